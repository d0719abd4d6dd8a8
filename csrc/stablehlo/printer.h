// Prints a function as StableHLO, in MLIR's generic syntax.
#pragma once

#include <string>

#include "graph/function.h"

namespace lockstep::stablehlo {

// `donations` holds, for each parameter, the output that reuses its memory or -1.
std::string print(const graph::Function& function, graph::IntSpan donations);

}  // namespace lockstep::stablehlo
