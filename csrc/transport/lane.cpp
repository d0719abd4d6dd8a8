#include "transport/lane.h"

#include <algorithm>

namespace lockstep::transport {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough for a peer on another core to fill a slot, or to hand a call to another thread and
// back.
constexpr std::chrono::microseconds kSpinTime{60};
// After this many spins in vain the peer probably shares this core, and most waits sleep at once.
// Yielding instead would give a whole time slice to the rank's own computing.
constexpr int kMostVainSpins = 4;
constexpr int kWaitsBetweenTrials = 16;

template <class Ready>
bool spin_until(const Ready& is_ready) {
  const auto deadline = Clock::now() + kSpinTime;
  while (!is_ready()) {
    if (Clock::now() > deadline) return false;
  }
  return true;
}

}  // namespace

Lane::Lane(Links& links, uint64_t key)
    : links_(links), key_(key), area_(links.host.lane_area(key)) {
  for (auto& counts : done_at_) counts.resize(place().local_size);
}

bool Lane::is_worth_spinning() const {
  return vain_waits_ < kMostVainSpins || vain_waits_ % kWaitsBetweenTrials == 0;
}

template <class Arrived>
void Lane::await(const Ranks& peers, const Arrived& has_arrived, Deadline& deadline) {
  const auto all_arrived = [&] { return std::ranges::all_of(peers, has_arrived); };
  if (all_arrived()) return;
  if (is_worth_spinning() && spin_until(all_arrived)) {
    vain_waits_ = 0;
    return;
  }
  ++vain_waits_;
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

Slot& Lane::claim_slot(size_t slots, Deadline& deadline) {
  slot_ = (slot_ + 1) % slots;
  const auto is_done = [&](int peer) {
    return channel(place().rank, peer).released >= done_at_[slot_][local(peer)];
  };
  await(readers_[slot_], is_done, deadline);
  readers_[slot_].clear();
  return area_of(place().rank).slots[slot_];
}

bool Lane::promise(const Ranks& peers) {
  for (const int peer : peers) {
    Channel& to_peer = channel(place().rank, peer);
    to_peer.promised = to_peer.posted + 1;
  }
  const auto all_will_post = [&] {
    return std::ranges::all_of(peers, [&](int peer) {
      const Channel& from_peer = channel(peer, place().rank);
      return std::max(from_peer.promised.load(), from_peer.posted.load()) > from_peer.released;
    });
  };
  return all_will_post() || (is_worth_spinning() && spin_until(all_will_post));
}

void Lane::post(int peer, const Parcel& parcel) {
  if (!place().is_local(peer)) {
    far_.try_emplace(peer, network(), key_, peer).first->second.post(parcel);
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
  await_far_posts(far_peers, deadline);
}

void Lane::await_far_posts(const Ranks& peers, Deadline& deadline) {
  for (auto next = peers.begin(); next != peers.end(); ++next) {
    const auto find_absent = [&] {
      Ranks absent{*next};
      std::copy_if(next + 1, peers.end(), std::back_inserter(absent), [&](int peer) {
        const std::unique_ptr<Transfer>& transfer = far_.at(peer).incoming().transfer;
        return !transfer || !transfer->has_begun();
      });
      return absent;
    };
    network().await(far_.at(*next).incoming(), find_absent, peers, deadline);
  }
  for (const int peer : peers)
    network().await(far_.at(peer).outgoing(), [peer] { return Ranks{peer}; }, peers, deadline);
}

std::span<std::byte> Lane::posted_by(int peer) const {
  const Channel::Message& message = next_message(peer);
  Slot& slot = area_of(peer).slots[message.slot];
  return std::span(slot.payload).subspan(message.offset, message.length);
}

Parcel Lane::peek(int peer) {
  if (!place().is_local(peer)) return far_.at(peer).peek();
  return {&area_of(peer).slots[next_message(peer).slot].signature, posted_by(peer)};
}

void Lane::release(int peer) {
  if (!place().is_local(peer)) {
    far_.at(peer).release();
    return;
  }
  ++channel(peer, place().rank).released;
  area_of(peer).doorbell.ring();
}

}  // namespace lockstep::transport
