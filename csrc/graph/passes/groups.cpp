#include "graph/passes/groups.h"

#include <algorithm>
#include <set>

namespace lockstep::graph {
namespace {

// A mesh's groups are shifts of each other. Where a shift does not fit, any ranks will do.
Ints groups_like(const Ints& members, int64_t rank_count) {
  const Ints ranks = range(0, rank_count);
  std::set<int64_t> left(ranks.begin(), ranks.end());
  const int64_t least = std::ranges::min(members);
  Ints groups;
  for (int64_t shift = 0; !left.empty(); shift = left.empty() ? 0 : *left.begin() - least) {
    const bool fits =
        std::ranges::all_of(members, [&](int64_t rank) { return left.contains(rank + shift); });
    for (const int64_t member : members)
      left.erase(groups.emplace_back(fits ? member + shift : *left.begin()));
  }
  return groups;
}

}  // namespace

Function list_all_groups(const Function& function, int64_t rank_count) {
  return rewrite(function, [&](const Node& node, Values operands) {
    if (node.op != Op::kCollective) return rebuild(node, std::move(operands));
    auto call = node.as<op::Collective>();
    if (rank_count % std::ssize(call.members) == 0)
      call.groups = groups_like(call.members, rank_count);
    return Node::make_many(call, node.shapes(), std::move(operands));
  });
}

}  // namespace lockstep::graph
