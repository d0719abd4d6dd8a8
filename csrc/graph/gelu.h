// The exact gelu. In float32 it and its slope are one node each, which the evaluator takes in one
// loop. StableHLO has neither.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

Value gelu(const Value& x);
Value gelu_slope(const Value& x);

Function spell_out_gelus(const Function& function);

}  // namespace lockstep::graph
