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

// The slot that this claims was offered two rounds ago. The peers released it before they offered
// their parts of the last round, so holding those parts here cannot deadlock.
std::span<std::byte> Rounds::begin() {
  Deadline waiting = deadline();
  Slot& slot = lane_.claim_slot(waiting);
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
  holding_ = true;
  if (auto* met = activity_.attendance.met) *met = std::min(*met, std::chrono::steady_clock::now());
  for (size_t i = 0; i < size(); ++i) {
    if (i == position_) {
      parts_[i] = part_for(i);
      continue;
    }
    const Parcel parcel = lane_.peek(members_[i]);
    if (parcel.signature->fingerprint != activity_.fingerprint) {
      give_up(explain_mismatch(members_[i], parcel.signature->text.get()));
    }
    parts_[i] = parcel.bytes;
  }
  return parts_;
}

const std::vector<Rounds::Bytes>& Rounds::share(Bytes part) {
  return exchange([part](size_t /*member*/) { return part; });
}

void Rounds::release() {
  if (!std::exchange(holding_, false)) return;
  for (const int peer : near_peers_) lane_.release(peer);
  for (const int peer : far_peers_) lane_.release(peer);
}

}  // namespace lockstep::transport
