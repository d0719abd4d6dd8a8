// Prints a function as StableHLO, in MLIR's generic syntax.
#pragma once

#include <string>

#include "graph/function.h"

namespace lockstep::stablehlo {

// `donations` holds, for each parameter, the output that reuses its memory or -1. For the
// partitioner, arguments and results have their tilings, and each op is named after its origin.
std::string print(const graph::Function& function, graph::IntSpan donations,
                  bool is_partitioned = false);

}  // namespace lockstep::stablehlo
