#include "transport/rounds.h"

namespace lockstep::transport {

Activity::Activity(const Call& call, uint64_t number, const Attendance& attendance)
    : text(call.description + " (call " + std::to_string(number) + " among " +
           name_ranks(call.members) + ")"),
      fingerprint(transport::fingerprint(text, call.members)),
      timeout(call.timeout),
      attendance(attendance) {}

Rounds::Rounds(Lane& lane, const Activity& activity, const Ranks& members)
    : lane_(lane),
      activity_(activity),
      members_(members),
      position_(std::ranges::find(members, lane.place().rank) - members.begin()),
      parts_(members.size()) {
  for (const int member : members) {
    if (member != lane.place().rank)
      (lane.place().is_local(member) ? near_peers_ : far_peers_).push_back(member);
  }
}

// The slot that this claims was offered at least two rounds ago. The peers released it before they
// offered their parts of the last round, so holding those parts here cannot deadlock.
std::span<std::byte> Rounds::begin(size_t slots) {
  Deadline waiting = deadline();
  Slot& slot = lane_.claim_slot(slots, waiting);
  slot.signature.fingerprint = activity_.fingerprint;
  slot.signature.text.set(activity_.text);
  signature_ = &slot.signature;
  return slot.payload;
}

const std::vector<Rounds::Bytes>& Rounds::exchange(const std::function<Bytes(size_t)>& part_for) {
  release();
  for (size_t i = 0; i < size(); ++i) {
    if (i != position_) lane_.post(members_[i], {signature_, part_for(i)});
  }
  Deadline waiting = deadline();
  lane_.await_posts(near_peers_, far_peers_, waiting);
  held_ = near_peers_;
  held_.insert(held_.end(), far_peers_.begin(), far_peers_.end());
  if (auto* met = activity_.attendance.met) *met = std::min(*met, std::chrono::steady_clock::now());
  for (size_t i = 0; i < size(); ++i)
    parts_[i] = i == position_ ? part_for(i) : checked_part_of(members_[i]);
  return parts_;
}

Rounds::Bytes Rounds::checked_part_of(int peer) {
  const Parcel parcel = lane_.peek(peer);
  if (parcel.signature->fingerprint != activity_.fingerprint)
    give_up(explain_mismatch(peer, parcel.signature->text.get()));
  return parcel.bytes;
}

void Rounds::give(Bytes part) {
  for (const int peer : near_peers_) lane_.post(peer, {signature_, part});
}

Rounds::Bytes Rounds::take(size_t giver) {
  release();
  const Ranks from{members_[giver]};
  Deadline waiting = deadline();
  lane_.await_posts(from, {}, waiting);
  held_ = from;
  return checked_part_of(from.front());
}

const std::vector<Rounds::Bytes>& Rounds::share(Bytes part) {
  return exchange([part](size_t /*member*/) { return part; });
}

void Rounds::release() {
  for (const int peer : held_) lane_.release(peer);
  held_.clear();
}

}  // namespace lockstep::transport
