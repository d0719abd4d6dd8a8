// Collectives as StableHLO's own ops. All those of one program have the same members, which are
// its replicas, in order.
#pragma once

#include <chrono>

#include "graph/builder.h"
#include "graph/function.h"

namespace lockstep::graph {

struct Collective {
  // kAllReduce and kPermute take any shape. In the others, dim 0 of the operand or the result runs
  // over the members, and is 1 if it does not.
  enum class Kind : uint8_t { kAllReduce, kAllGather, kReduceScatter, kAllToAll, kPermute };

  static Collective of(const Node& node);

  // Returns the result, and then the token for the next effect.
  Values apply(const Value& operand, const Value& token) const;

  Kind kind = Kind::kAllGather;
  Combiner combiner = Combiner::kSum;
  // Ranks in the job.
  Ints members;
  // For kPermute, positions among the members: a source, its target, the next source and so on.
  Ints pairs;
  // As the user would know the call.
  std::string description;
  std::chrono::milliseconds timeout{0};
};

// In the order of the effect chain.
std::vector<Node*> find_collectives(const Function& function);

// StableHLO's collectives take no token, and XLA may reorder or prune them. So this appends a
// scalar, which must be passed as true, and threads it through them to one more output.
Function order_by_data(const Function& function);

}  // namespace lockstep::graph
