#include "transport/hierarchy.h"

#include <set>

#include "transport/algorithms.h"

namespace lockstep::transport {

Hierarchy::Hierarchy(Lane& lane, const Ranks& members) : lane_(lane), members_(members) {
  const std::vector<int>& starts = lane.place().host_starts;
  if (starts.empty()) return;
  std::set<ptrdiff_t> hosts;
  for (const int member : members) {
    if (lane.place().is_local(member)) neighbours_.push_back(member);
    if (hosts.insert(std::ranges::upper_bound(starts, member) - starts.begin()).second)
      leaders_.push_back(member);
  }
}

void Hierarchy::all_reduce(Activity activity, const Reduction& how, const Stream& input,
                           const Stream& output) const {
  // Each stage waits longer than the one before, so that the rank which knows who is absent gives
  // up first and tells the others.
  constexpr std::chrono::seconds kHeadStart(1);
  {
    Rounds rounds(lane_, activity, neighbours_);
    transport::all_reduce(
        rounds, {how.op == ReduceOp::kAverage ? ReduceOp::kSum : how.op, how.dtype}, input, output);
  }
  activity.timeout += kHeadStart;
  if (lane_.place().rank == neighbours_.front()) {
    Rounds rounds(lane_, activity, leaders_);
    transport::all_reduce(rounds, how, output, output);
  }
  activity.timeout += kHeadStart;
  Rounds rounds(lane_, activity, neighbours_);
  broadcast(rounds, 0, output, output);
}

void Hierarchy::reduce_scatter(const Activity& activity, const Reduction& how, const Stream& input,
                               const Stream& output) const {
  std::vector<std::byte> reduced(input.size());
  all_reduce(activity, how, input, Stream(reduced));
  const size_t position = std::ranges::find(members_, lane_.place().rank) - members_.begin();
  output.write(0, std::span(reduced).subspan(position * output.size(), output.size()));
}

}  // namespace lockstep::transport
