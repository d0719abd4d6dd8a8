// A Unix socket to every other rank on this host. The sockets hand out the shared memory, carry
// sends, and show at once that a peer has gone.
#pragma once

#include <mutex>
#include <optional>

#include "transport/deadline.h"
#include "transport/descriptor.h"
#include "transport/placement.h"

namespace lockstep::transport {

struct Packet {
  static constexpr size_t kMaxBytes = size_t{16} << 10;

  std::vector<std::byte> bytes;
  Descriptor attachment;
};

// Peers are given by their rank in the job. Thread-safe.
class Sockets {
 public:
  // Returns once every rank of the host has arrived.
  Sockets(const Placement& place, size_t shared_bytes, Deadline& deadline);

  const Descriptor& shared_memory() const { return shared_[0]; }
  // An empty file that lasts as long as any rank does, for process groups to keep their store in.
  const Descriptor& shared_file() const { return shared_[1]; }

  // False if the socket is full, or the peer has gone.
  bool try_send(int peer, const Packet& packet);
  std::optional<Packet> try_receive(int peer);

  // Known once try_receive has returned all that the peer sent.
  bool is_gone(int peer) const;

  // Sleeps until a socket has news or `writable_peer`'s has room.
  void sleep(std::chrono::milliseconds limit, std::optional<int> writable_peer = {}) const;

  // For a forked child, whose copies would keep its parent's death from showing.
  void close_all() noexcept;

 private:
  const Descriptor& socket_of(int peer) const { return sockets_[peer - place_.first_local_rank]; }
  Descriptor& socket_of(int peer) { return sockets_[peer - place_.first_local_rank]; }
  Ranks unconnected() const;
  void connect_to(int peer, Deadline& deadline);
  void accept_higher_ranks(const Descriptor& listener, Deadline& deadline);

  Placement place_;
  // A socket is closed at its end. The mutex is never held while waiting.
  mutable std::mutex mutex_;
  std::vector<Descriptor> sockets_;
  std::vector<Descriptor> shared_;
};

}  // namespace lockstep::transport
