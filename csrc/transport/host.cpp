#include "transport/host.h"

namespace lockstep::transport {
namespace {

// How a packet begins.
struct Label {
  Letter::Envelope envelope;
  std::optional<uint64_t> place_in_depot;
};

}  // namespace

// A short letter travels in its packet. A long one waits in this rank's depot, or if that has no
// room, in memory of its own.
Packet Host::pack(const Letter::Envelope& envelope, const Stream& contents) {
  const bool fits = sizeof(Label) + contents.size() <= Packet::kMaxBytes;
  const Label label{envelope, fits ? std::nullopt : depots_.leave(contents)};
  Packet packet{std::vector<std::byte>(sizeof(label) + (fits ? contents.size() : 0))};
  std::memcpy(packet.bytes.data(), &label, sizeof(label));
  if (fits) {
    contents.read(0, std::span(packet.bytes).subspan(sizeof(label)));
  } else if (!label.place_in_depot) {
    packet.attachment = create_memory(contents.size());
    contents.read(0, {map_memory(packet.attachment, contents.size()).get(), contents.size()});
  }
  return packet;
}

Letter Host::unpack(int sender, Packet packet) {
  Label label{};
  std::memcpy(&label, packet.bytes.data(), sizeof(label));
  Letter letter{.sender = sender, .envelope = label.envelope};
  if (label.place_in_depot) {
    depots_.fetch(sender - place_.first_local_rank, *label.place_in_depot, letter);
  } else if (packet.attachment) {
    Mapping mapping = map_memory(packet.attachment, letter.envelope.bytes);
    letter.contents = {mapping.get(), letter.envelope.bytes};
    letter.owner = std::move(mapping);
  } else {
    auto bytes = std::make_shared<std::vector<std::byte>>(std::move(packet.bytes));
    letter.contents = std::span(*bytes).subspan(sizeof(label));
    letter.owner = std::move(bytes);
  }
  return letter;
}

Host::Host(const Placement& place, Deadline& deadline)
    : place_(place),
      sockets_(place, SharedArea::bytes(place.local_size), deadline),
      area_(sockets_.shared_memory(), place.local_size) {}

void Host::send(int peer, const Letter::Envelope& envelope, const Stream& contents,
                Deadline& deadline) {
  Packet packet = pack(envelope, contents);
  if (peer == place_.rank) {
    const std::scoped_lock lock(letters_mutex_);
    letters_.push_back(unpack(peer, std::move(packet)));
    return;
  }
  while (!sockets_.try_send(peer, packet)) {
    // The peer may be stuck sending to this rank.
    read_sockets();
    if (const auto lost = loss(peer)) deadline.give_up(*lost);
    deadline.check({peer});
    sockets_.sleep(kPollInterval, peer);
  }
}

void Host::collect(std::list<Letter>& letters) {
  read_sockets();
  const std::scoped_lock lock(letters_mutex_);
  letters.splice(letters.end(), letters_);
}

std::optional<std::string> Host::loss(int peer) {
  if (peer == place_.rank) return std::nullopt;
  const bool gone = sockets_.is_gone(peer);
  const State state = status_of(peer).state;
  if (state == State::kRunning && !gone) return std::nullopt;
  return explain_loss(peer, state, state == State::kFailed ? status_of(peer).failure.get() : "");
}

void Host::announce(State state, std::string_view failure) {
  RankStatus& own = status_of(place_.rank);
  own.failure.set(failure);
  own.state = state;
}

void Host::read_sockets() {
  const std::scoped_lock lock(letters_mutex_);
  for (int peer = place_.first_local_rank; place_.is_local(peer); ++peer) {
    while (std::optional<Packet> packet = sockets_.try_receive(peer)) {
      letters_.push_back(unpack(peer, std::move(*packet)));
    }
  }
}

}  // namespace lockstep::transport
