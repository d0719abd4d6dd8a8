// The nodes that the evaluator takes in one step, and that StableHLO lacks.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

// - A view with any strides becomes a gather, which XLA fuses into its readers.
// - Complex numbers are taken apart or put together, in place of a bitcast to or from their parts.
// - The magnitude of an infinite part is made infinite where the other is NaN.
// - gelu and its slope become their formulas.
Function spell_out(const Function& function);

}  // namespace lockstep::graph
