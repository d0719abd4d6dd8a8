// The exact gelu. In float32 it and its slope are one node each, which the evaluator takes in one
// loop. StableHLO has neither.
#pragma once

#include "graph/node.h"

namespace lockstep::graph {

Value gelu(const Value& x);
Value gelu_slope(const Value& x);

// The same in other nodes.
Value gelu_formula(const Value& x);
Value gelu_slope_formula(const Value& x);

}  // namespace lockstep::graph
