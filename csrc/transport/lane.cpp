#include "transport/lane.h"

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

}  // namespace

Lane::Lane(Links& links, uint64_t key)
    : links_(links), key_(key), area_(links.host.lane_area(key)) {
  for (auto& counts : done_at_) counts.resize(place().local_size);
}

template <class Arrived>
void Lane::await(const Ranks& peers, const Arrived& has_arrived, Deadline& deadline) {
  const auto all_arrived = [&] { return std::ranges::all_of(peers, has_arrived); };
  if (spin_until(all_arrived)) return;
  while (true) {
    area_of(place().rank).doorbell.sleep_unless(all_arrived, kPollInterval);
    if (all_arrived()) return;
    links_.host.read_sockets();
    Ranks absent;
    for (const int peer : peers) {
      // In this order, since a peer may do its part and then leave.
      const std::optional<std::string> lost = links_.host.loss(peer);
      if (has_arrived(peer)) continue;
      if (lost) deadline.give_up(*lost);
      absent.push_back(peer);
    }
    if (!absent.empty()) deadline.check(absent);
  }
}

Slot& Lane::claim_slot(Deadline& deadline) {
  slot_ = (slot_ + 1) % kSlots;
  const auto is_done = [&](int peer) {
    return channel(place().rank, peer).released >= done_at_[slot_][local(peer)];
  };
  await(readers_[slot_], is_done, deadline);
  readers_[slot_].clear();
  return area_of(place().rank).slots[slot_];
}

void Lane::post(int peer, const Parcel& parcel) {
  if (!place().is_local(peer)) {
    links_.network->post(key_, peer, parcel);
    return;
  }
  Channel& to_peer = channel(place().rank, peer);
  const uint64_t number = to_peer.posted;
  const std::byte* payload = area_of(place().rank).slots[slot_].payload.data();
  to_peer.messages[number % kSlots] = {static_cast<uint32_t>(slot_),
                                       static_cast<uint32_t>(parcel.bytes.data() - payload),
                                       static_cast<uint32_t>(parcel.bytes.size())};
  readers_[slot_].push_back(peer);
  done_at_[slot_][local(peer)] = number + 1;
  to_peer.posted = number + 1;
  area_of(peer).doorbell.ring();
}

void Lane::await_posts(const Ranks& near_peers, const Ranks& far_peers, Deadline& deadline) {
  const auto has_posted = [&](int peer) {
    const Channel& from_peer = channel(peer, place().rank);
    return from_peer.posted > from_peer.released;
  };
  await(near_peers, has_posted, deadline);
  if (!far_peers.empty()) links_.network->await_posts(key_, far_peers, deadline);
}

std::span<std::byte> Lane::posted_by(int peer) const {
  const Channel::Message& message = next_message(peer);
  Slot& slot = area_of(peer).slots[message.slot];
  return std::span(slot.payload).subspan(message.offset, message.length);
}

Parcel Lane::peek(int peer) {
  if (!place().is_local(peer)) return links_.network->peek(key_, peer);
  return {&area_of(peer).slots[next_message(peer).slot].signature, posted_by(peer)};
}

void Lane::release(int peer) {
  if (!place().is_local(peer)) {
    links_.network->release(key_, peer);
    return;
  }
  ++channel(peer, place().rank).released;
  area_of(peer).doorbell.ring();
}

}  // namespace lockstep::transport
