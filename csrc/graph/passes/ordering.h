// StableHLO's collectives take no token, and XLA may reorder or prune them.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

// If `function` has any, appends a scalar that is true, and threads it through
// them to one more output.
Function order_by_data(const Function& function);

}  // namespace lockstep::graph
