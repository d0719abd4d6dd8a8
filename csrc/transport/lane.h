// A series of collective calls that is independent of all others, with memory and counts of its
// own. Calls in two lanes may run at the same time, and in any order. The default group and the
// calls outside any group share a lane, and every other group has its own.
#pragma once

#include "transport/far_channel.h"
#include "transport/links.h"

namespace lockstep::transport {

// For one thread at a time. Peers are given by their rank in the job.
class Lane {
 public:
  Lane(Links& links, uint64_t key);

  const Placement& place() const { return links_.place; }
  Network& network() const { return *links_.network; }
  uint64_t key() const { return key_; }

  // Waits until the peers have released the slot that is next among the first `slots`, and returns
  // it.
  Slot& claim_slot(size_t slots, Deadline& deadline);

  // Tells the peers, which are on this host, that this rank is about to post to them. Returns
  // whether all say the same within moments.
  bool promise(const Ranks& peers);

  // The parcel lies in the slot that this rank claimed last.
  void post(int peer, const Parcel& parcel);
  void await_posts(const Ranks& near_peers, const Ranks& far_peers, Deadline& deadline);
  // What `peer` posted, which stays valid until it is released.
  Parcel peek(int peer);
  // For a peer on this host, the same bytes where they lie in its slot.
  std::span<std::byte> posted_by(int peer) const;
  void release(int peer);

 private:
  int local(int rank) const { return rank - place().first_local_rank; }
  RankArea& area_of(int rank) const { return area_.rank(local(rank)); }
  Channel& channel(int from, int to) const { return area_.channel(local(from), local(to)); }
  const Channel::Message& next_message(int peer) const {
    const Channel& from_peer = channel(peer, place().rank);
    return from_peer.messages[from_peer.released % kSlots];
  }

  bool is_worth_spinning() const;
  void await_far_posts(const Ranks& peers, Deadline& deadline);
  template <class Arrived>
  void await(const Ranks& peers, const Arrived& has_arrived, Deadline& deadline);

  Links& links_;
  uint64_t key_;
  LaneArea area_;
  size_t slot_ = 0;
  // In a row, that ended in sleep.
  int64_t vain_waits_ = 0;
  // For each slot, its last readers, and how many messages each must have released to be done.
  std::array<Ranks, kSlots> readers_;
  std::array<std::vector<uint64_t>, kSlots> done_at_;
  // Each is made at its first use.
  std::map<int, FarChannel> far_;
};

}  // namespace lockstep::transport
