#include "transport/host.h"

#include <algorithm>

namespace lockstep::transport {
namespace {

// Long enough for a peer on another core to fill a slot, and short enough to cost little when
// there are more ranks than cores.
constexpr std::chrono::microseconds kSpinTime{60};

template <class Ready>
bool spin_until(const Ready& is_ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!is_ready()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
  }
  return true;
}

// A short letter travels in its packet, a long one in memory of its own.
Packet pack(const Letter::Envelope& envelope, const Stream& contents) {
  const bool fits = sizeof(envelope) + contents.size() <= Packet::kMaxBytes;
  Packet packet{std::vector<std::byte>(sizeof(envelope) + (fits ? contents.size() : 0))};
  std::memcpy(packet.bytes.data(), &envelope, sizeof(envelope));
  if (fits) {
    contents.read(0, std::span(packet.bytes).subspan(sizeof(envelope)));
  } else {
    packet.attachment = create_memory(contents.size());
    contents.read(0, {map_memory(packet.attachment, contents.size()).get(), contents.size()});
  }
  return packet;
}

Letter unpack(int sender, Packet packet) {
  Letter letter{.sender = sender};
  std::memcpy(&letter.envelope, packet.bytes.data(), sizeof(letter.envelope));
  if (packet.attachment) {
    Mapping mapping = map_memory(packet.attachment, letter.envelope.bytes);
    letter.contents = {mapping.get(), letter.envelope.bytes};
    letter.owner = std::move(mapping);
  } else {
    auto bytes = std::make_shared<std::vector<std::byte>>(std::move(packet.bytes));
    letter.contents = std::span(*bytes).subspan(sizeof(letter.envelope));
    letter.owner = std::move(bytes);
  }
  return letter;
}

}  // namespace

Host::Host(const Placement& place, Deadline& deadline)
    : place_(place),
      sockets_(place, SharedArea::bytes(place.local_size), deadline),
      area_(sockets_.shared_memory(), place.local_size) {
  for (auto& counts : done_at_) counts.resize(place.local_size);
}

template <class Arrived>
void Host::await(const Ranks& peers, const Arrived& has_arrived, Deadline& deadline) {
  const auto all_arrived = [&] { return std::ranges::all_of(peers, has_arrived); };
  if (spin_until(all_arrived)) return;
  while (true) {
    area_of(place_.rank).doorbell.sleep_unless(all_arrived, kPollInterval);
    if (all_arrived()) return;
    read_sockets();
    Ranks absent;
    for (const int peer : peers) {
      // In this order, since a peer may do its part and then leave.
      const std::optional<std::string> lost = loss(peer);
      if (has_arrived(peer)) continue;
      if (lost) deadline.give_up(*lost);
      absent.push_back(peer);
    }
    if (!absent.empty()) deadline.check(absent);
  }
}

Slot& Host::claim_slot(Deadline& deadline) {
  slot_ = (slot_ + 1) % kSlots;
  const auto is_done = [&](int peer) {
    return channel(place_.rank, peer).released >= done_at_[slot_][peer - place_.first_local_rank];
  };
  await(readers_[slot_], is_done, deadline);
  readers_[slot_].clear();
  return area_of(place_.rank).slots[slot_];
}

void Host::post(int peer, const Parcel& parcel) {
  Channel& to_peer = channel(place_.rank, peer);
  const uint64_t number = to_peer.posted;
  const std::byte* payload = area_of(place_.rank).slots[slot_].payload.data();
  to_peer.messages[number % kSlots] = {static_cast<uint32_t>(slot_),
                                       static_cast<uint32_t>(parcel.bytes.data() - payload),
                                       static_cast<uint32_t>(parcel.bytes.size())};
  readers_[slot_].push_back(peer);
  done_at_[slot_][peer - place_.first_local_rank] = number + 1;
  to_peer.posted = number + 1;
  area_of(peer).doorbell.ring();
}

void Host::await_posts(const Ranks& peers, Deadline& deadline) {
  const auto has_posted = [&](int peer) {
    const Channel& from_peer = channel(peer, place_.rank);
    return from_peer.posted > from_peer.released;
  };
  await(peers, has_posted, deadline);
}

std::span<std::byte> Host::posted_by(int peer) const {
  const Channel::Message& message = next_message(peer);
  Slot& slot = area_of(peer).slots[message.slot];
  return std::span(slot.payload).subspan(message.offset, message.length);
}

Parcel Host::peek(int peer) {
  return {&area_of(peer).slots[next_message(peer).slot].signature, posted_by(peer)};
}

void Host::release(int peer) {
  ++channel(peer, place_.rank).released;
  area_of(peer).doorbell.ring();
}

void Host::send(int peer, const Letter::Envelope& envelope, const Stream& contents,
                Deadline& deadline) {
  Packet packet = pack(envelope, contents);
  if (peer == place_.rank) {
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
  letters.splice(letters.end(), letters_);
}

std::optional<std::string> Host::loss(int peer) {
  if (peer == place_.rank) return std::nullopt;
  const bool gone = sockets_.is_gone(peer);
  const State state = area_of(peer).state;
  if (state == State::kRunning && !gone) return std::nullopt;
  return explain_loss(peer, state, state == State::kFailed ? area_of(peer).failure.get() : "");
}

void Host::announce(State state, std::string_view failure) {
  RankArea& own = area_of(place_.rank);
  own.failure.set(failure);
  own.state = state;
  for (int rank = place_.first_local_rank; place_.is_local(rank); ++rank)
    area_of(rank).doorbell.ring();
}

void Host::read_sockets() {
  for (int peer = place_.first_local_rank; place_.is_local(peer); ++peer) {
    while (std::optional<Packet> packet = sockets_.try_receive(peer)) {
      letters_.push_back(unpack(peer, std::move(*packet)));
    }
  }
}

}  // namespace lockstep::transport
