// Prints a function as StableHLO, in MLIR's generic syntax.
#pragma once

#include <string>

#include "graph/function.h"

namespace lockstep::graph {

// `donations` holds, for each parameter, the output that reuses its memory or -1.
std::string to_stablehlo(const Function& function, IntSpan donations, const std::string& name);

}  // namespace lockstep::graph
