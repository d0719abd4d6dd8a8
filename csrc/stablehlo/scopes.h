// A loop's body lies among the other nodes of a graph, but in a region of its own in StableHLO.
#pragma once

#include <unordered_map>

#include "graph/function.h"

namespace lockstep::stablehlo {

inline const graph::Node& start_of(const graph::Node& loop_end) {
  return loop_end.operands.front().node();
}

// The nodes of each loop's body by its start, and the others under null, each after its operands.
// Parameters and starts are left out.
using Scopes = std::unordered_map<const graph::Node*, std::vector<const graph::Node*>>;
Scopes scopes_of(const graph::Function& function);

}  // namespace lockstep::stablehlo
