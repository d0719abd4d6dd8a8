// A stage of a collective call, as a series of rounds. In each, every member offers every other a
// part of its outbox. Each part carries the call's signature, so ranks that disagree find out in
// the first round, before any of them has a result.
#pragma once

#include "transport/lane.h"

namespace lockstep::transport {

// A call that is under way.
struct Activity {
  // `number` counts the calls of the call's group.
  Activity(const Call& call, uint64_t number, const Attendance& attendance);

  Deadline deadline(int rank) const {
    return {rank, text, timeout, attendance.interrupt, attendance.origin, &lookout};
  }

  std::string text;
  uint64_t fingerprint;
  std::chrono::milliseconds timeout;
  const Attendance& attendance;
  Lookout lookout;
};

class Rounds {
 public:
  using Bytes = std::span<const std::byte>;

  // `members` are those of the call's members that take part in this stage.
  Rounds(Lane& lane, const Activity& activity, const Ranks& members);
  Rounds(const Rounds&) = delete;
  Rounds& operator=(const Rounds&) = delete;
  ~Rounds() { release(); }

  size_t size() const { return members_.size(); }
  // This rank's place among the members.
  size_t position() const { return position_; }

  // Starts a round, and returns its outbox. What the last round returned stays valid.
  std::span<std::byte> begin(size_t slots = kSlotsOfExchanges);

  // Offers member i `part_for(i)`, which lies in the outbox. Returns what each member, this one
  // included, offered to this one.
  const std::vector<Bytes>& exchange(const std::function<Bytes(size_t)>& part_for);
  const std::vector<Bytes>& share(Bytes part);

  // Half a round each, for members of one host that have met in this call. A giver may be ahead by
  // all but one of the slots that it begins its rounds with.
  void give(Bytes part);
  Bytes take(size_t giver);

  // Whether all members share this host's memory.
  bool can_borrow() const { return far_peers_.empty(); }
  // The part that another member offered to this one alone, for writing. Its owner may read it
  // after the next round, until it begins the one after that.
  std::span<std::byte> borrow(size_t member) { return lane_.posted_by(members_[member]); }

  [[noreturn]] void give_up(const std::string& cause) const { deadline().give_up(cause); }

 private:
  Deadline deadline() const { return activity_.deadline(lane_.place().rank); }
  Bytes checked_part_of(int peer);
  void release();

  Lane& lane_;
  const Activity& activity_;
  const Ranks& members_;
  size_t position_;
  Ranks near_peers_;
  Ranks far_peers_;
  const Signature* signature_ = nullptr;
  std::vector<Bytes> parts_;
  Ranks held_;
};

}  // namespace lockstep::transport
