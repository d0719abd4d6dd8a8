#include "transport/sockets.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <thread>

namespace lockstep::transport {
namespace {

struct Hello {
  int rank;
  int world_size;
};

// In the abstract namespace, so there is no file to leave behind and no port to choose.
struct Address {
  Address(const Placement& place, int rank) {
    const std::string name = "lockstep/" + std::to_string(geteuid()) + "/" +
                             std::to_string(fingerprint(place.job)) + "/" + std::to_string(rank);
    name.copy(&address.sun_path[1], name.size());
    size = offsetof(sockaddr_un, sun_path) + 1 + name.size();
  }

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX};
  socklen_t size;
};

Descriptor new_socket() {
  return Descriptor(check_system(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                                 "create a socket"));
}

// Anyone can reach an abstract address, so each end asks the kernel who the other is.
bool is_own_user(const Descriptor& socket) {
  ucred credentials{};
  socklen_t size = sizeof(credentials);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &credentials, &size) == 0 &&
         credentials.uid == geteuid();
}

void wait_readable(const Descriptor& socket) {
  pollfd watched{.fd = socket.get(), .events = POLLIN};
  poll(&watched, 1, kPollInterval.count());
}

struct Control {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

// Closes `socket` at its end.
std::optional<Packet> receive_from(Descriptor& socket) {
  if (!socket) return std::nullopt;
  std::array<std::byte, Packet::kMaxBytes> buffer;
  iovec payload{buffer.data(), buffer.size()};
  Control control;
  msghdr message{.msg_iov = &payload,
                 .msg_iovlen = 1,
                 .msg_control = control.bytes.data(),
                 .msg_controllen = control.bytes.size()};
  ssize_t size = recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC);
  // A peer that left packets of ours unread reports a reset once, ahead of what it sent.
  if (size < 0 && errno == ECONNRESET) size = recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return std::nullopt;
  if (size <= 0) {
    socket = Descriptor();
    return std::nullopt;
  }
  if ((message.msg_flags & MSG_CTRUNC) != 0) {
    throw Error("could not receive a message: too many open files. Raise `ulimit -n`.");
  }
  Packet packet{{buffer.begin(), buffer.begin() + size}};
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message)) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(header), sizeof(number));
    packet.attachment = Descriptor(number);
  }
  return packet;
}

}  // namespace

// Each rank connects to the first rank last. When that one has heard from all, every other
// connection has therefore been made too, and it hands out the memory as the signal to go on.
Sockets::Sockets(const Placement& place, size_t shared_bytes, Deadline& deadline)
    : place_(place), sockets_(place.local_size) {
  const Descriptor listener = new_socket();
  const Address own(place, place.rank);
  if (bind(listener.get(), own.get(), own.size) != 0) {
    deadline.give_up("another process on this host is already this rank of the job '" + place.job +
                     "'. Give each process its own RANK, and each job its own MASTER_PORT.");
  }
  check_system(listen(listener.get(), place.local_size), "listen on a socket");

  const int first = place.first_local_rank;
  for (int peer = place.rank - 1; peer >= first; --peer) connect_to(peer, deadline);
  if (place.rank == first) {
    accept_higher_ranks(listener, deadline);
    for (const size_t bytes : {shared_bytes, size_t{0}}) {
      Packet memory{{std::byte{0}}, create_memory(bytes)};
      for (int peer = first + 1; place.is_local(peer); ++peer) try_send(peer, memory);
      shared_.push_back(std::move(memory.attachment));
    }
    return;
  }
  while (shared_.size() < 2) {
    wait_readable(socket_of(first));
    if (std::optional<Packet> memory = try_receive(first)) {
      shared_.push_back(std::move(memory->attachment));
    } else if (is_gone(first)) {
      deadline.give_up(name_ranks({first}) + " has exited or given up; see its output.");
    } else {
      deadline.check({first});
    }
  }
  accept_higher_ranks(listener, deadline);
}

Ranks Sockets::unconnected() const {
  Ranks ranks;
  for (int peer = place_.rank + 1; place_.is_local(peer); ++peer) {
    if (!socket_of(peer)) ranks.push_back(peer);
  }
  return ranks;
}

void Sockets::connect_to(int peer, Deadline& deadline) {
  const Address address(place_, peer);
  Descriptor socket = new_socket();
  while (connect(socket.get(), address.get(), address.size) != 0) {
    deadline.check({peer});
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  if (!is_own_user(socket))
    deadline.give_up("another user's process poses as " + name_ranks({peer}));
  const Hello hello{place_.rank, place_.world_size};
  send(socket.get(), &hello, sizeof(hello), MSG_NOSIGNAL);
  socket_of(peer) = std::move(socket);
}

void Sockets::accept_higher_ranks(const Descriptor& listener, Deadline& deadline) {
  while (!unconnected().empty()) {
    deadline.check(unconnected());
    wait_readable(listener);
    Descriptor socket(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket || !is_own_user(socket)) continue;
    std::optional<Packet> packet;
    while (socket && !packet) {
      deadline.check(unconnected());
      wait_readable(socket);
      packet = receive_from(socket);
    }
    if (!packet || packet->bytes.size() != sizeof(Hello)) continue;
    Hello hello{};
    std::memcpy(&hello, packet->bytes.data(), sizeof(hello));
    if (hello.world_size != place_.world_size || !place_.is_local(hello.rank)) {
      deadline.give_up(name_ranks({hello.rank}) +
                       " has WORLD_SIZE=" + std::to_string(hello.world_size) +
                       ", and this rank has WORLD_SIZE=" + std::to_string(place_.world_size) +
                       " and LOCAL_WORLD_SIZE=" + std::to_string(place_.local_size) +
                       ". Give all ranks of a host the same values.");
    }
    socket_of(hello.rank) = std::move(socket);
  }
}

bool Sockets::try_send(int peer, const Packet& packet) {
  const std::scoped_lock lock(mutex_);
  if (!socket_of(peer)) return false;
  iovec payload{const_cast<std::byte*>(packet.bytes.data()), packet.bytes.size()};
  msghdr message{.msg_iov = &payload, .msg_iovlen = 1};
  Control control;
  if (packet.attachment) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = control.bytes.size();
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    *header = {
        .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    const int number = packet.attachment.get();
    std::memcpy(CMSG_DATA(header), &number, sizeof(number));
  }
  const ssize_t sent = sendmsg(socket_of(peer).get(), &message, MSG_NOSIGNAL);
  if (sent < 0 && (errno == EAGAIN || errno == EINTR || errno == ETOOMANYREFS || errno == EPIPE ||
                   errno == ECONNRESET)) {
    return false;
  }
  check_system(sent, "send to a peer");
  return true;
}

std::optional<Packet> Sockets::try_receive(int peer) {
  const std::scoped_lock lock(mutex_);
  return receive_from(socket_of(peer));
}

bool Sockets::is_gone(int peer) const {
  const std::scoped_lock lock(mutex_);
  return !socket_of(peer);
}

void Sockets::sleep(std::chrono::milliseconds limit, std::optional<int> writable_peer) const {
  std::vector<pollfd> watched;
  watched.reserve(sockets_.size());
  {
    const std::scoped_lock lock(mutex_);
    for (const Descriptor& socket : sockets_)
      watched.push_back({.fd = socket.get(), .events = POLLIN});
  }
  if (writable_peer) watched[*writable_peer - place_.first_local_rank].events |= POLLOUT;
  poll(watched.data(), watched.size(), static_cast<int>(limit.count()));
}

void Sockets::close_all() noexcept {
  for (Descriptor& socket : sockets_) socket = Descriptor();
}

}  // namespace lockstep::transport
