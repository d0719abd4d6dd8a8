// The collectives of a group that spans hosts. The first member on each host leads it: it alone
// uses the network, so each byte crosses once for each host.
//
// The data goes in chunks through three stages, with several chunks under way. A host first joins
// its members' parts. Then each leader gets the shares that it is to combine or pass on, and sends
// the results to the others. Last, it hands them to its members.
#pragma once

#include "transport/crossings.h"
#include "transport/reduction.h"

namespace lockstep::transport {

class Hierarchy {
 public:
  static bool spans_hosts(const Placement& place, const Ranks& members);

  Hierarchy(Lane& lane, const Call& call, const Activity& activity);

  // As those of algorithms.h.
  void all_reduce(const Reduction& how, const Stream& input, const Stream& output);
  void broadcast(size_t root, const Stream& input, const Stream& output);
  void all_gather(const Stream& input, const Stream& output);
  void reduce_scatter(const Reduction& how, const Stream& input, const Stream& output);
  // Here each member sends its own blocks, which no two share.
  void all_to_all(const Stream& input, const Stream& output);

 private:
  struct Chunk;
  using Stage = std::function<void(Chunk&)>;

  void run(size_t total, size_t chunk_bytes, const Stage& start, const Stage& middle,
           const Stage& end);
  bool is_brief(size_t bytes) const;
  Rounds within_host() { return {lane_, within_, neighbours_}; }
  Stream reduced_within_host(const Reduction& how, const Stream& input, const Stream& room);
  void hand_to_members(const Stream& part, size_t giver = 0);
  // The same range of the block of each of a host's members.
  Stream blocks_of(size_t host, const Stream& whole, const Chunk& chunk) const;
  void combine(const Reduction& how, const Stream& own, Chunk& chunk, const Stream& result) const;

  Lane& lane_;
  const Call& call_;
  // By host, its members' places in the group.
  std::vector<std::vector<size_t>> places_;
  size_t own_host_ = 0;
  Ranks neighbours_;  // The members on this host.
  Ranks leaders_;     // By host.
  // The other hosts, starting with the next so that no leader is everyone's first, and their
  // leaders. Both are empty except in a leader.
  std::vector<size_t> others_;
  Ranks other_leaders_;
  Activity within_;
  Activity between_;
};

}  // namespace lockstep::transport
