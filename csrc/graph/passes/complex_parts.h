// What StableHLO lacks for complex numbers.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

// Takes numbers apart, or puts them together, in place of a bitcast to or from their parts. It also
// makes the magnitude of an infinite part infinite where the other is NaN.
Function spell_out_complex_parts(const Function& function);

}  // namespace lockstep::graph
