// Collectives as StableHLO's own ops.
#pragma once

#include "graph/builder.h"
#include "graph/function.h"

namespace lockstep::graph {

// Returns the result, and then the token for the next effect.
Values collective(const op::Collective& call, const Value& operand, const Value& token);

// In the order of the effect chain.
std::vector<Node*> find_collectives(const Function& function);

}  // namespace lockstep::graph
