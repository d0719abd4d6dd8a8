#include "transport/turns.h"

#include <cstring>
#include <set>

namespace lockstep::transport {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kPatience(1);

}  // namespace

struct Turns::Notice {
  uint64_t group_key;
  uint64_t number;
  decltype(Signature::text) text;
};

Activity Turns::begin(const Call& call, const Attendance& attendance) {
  const Clock::time_point start = Clock::now();
  Notice own{call.group_key()};
  {
    const std::scoped_lock lock(mutex_);
    own.number = ++calls_begun_[own.group_key];
    // A rank that is always the last to come would leave notices to fill its sockets.
    if (call.group != 0 && start - last_collected_ > kPatience) {
      last_collected_ = start;
      mailbox_.collect();
    }
  }
  Activity activity(call, own.number, attendance);
  if (!attendance.holds_up_rank) return activity;
  own.text.set(activity.text);
  activity.lookout = [this, &call, &attendance, start, own, told = std::set<int>()](
                         const Ranks& absent) mutable -> std::optional<std::string> {
    if (Clock::now() - start < kPatience) return std::nullopt;
    mailbox_.collect();
    for (const int peer : absent) {
      if (auto cause = find_standoff(peer)) return cause;
      // Of two ranks in different lanes, at least one is outside the default group.
      if (call.group == 0 || !told.insert(peer).second) continue;
      Deadline deadline(rank_, call.description, call.timeout, attendance.interrupt);
      mailbox_.notify(peer, std::as_writable_bytes(std::span(&own, 1)), deadline);
    }
    return std::nullopt;
  };
  return activity;
}

// The peer is held up by a call that this rank has yet to begin, and cannot while it waits.
std::optional<std::string> Turns::find_standoff(int absent_peer) {
  const std::optional<Letter> letter = mailbox_.last_notice_from(absent_peer);
  if (!letter) return std::nullopt;
  Notice its{};
  std::memcpy(&its, letter->contents.data(), sizeof(its));
  const std::scoped_lock lock(mutex_);
  if (calls_begun_[its.group_key] >= its.number) return std::nullopt;
  return explain_mismatch(absent_peer, its.text.get());
}

}  // namespace lockstep::transport
