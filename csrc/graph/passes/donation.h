// Chooses which output takes over each donated parameter's memory.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

// For each parameter, the index of an output of the same shape, or -1. Any such pairing is correct,
// but XLA has to copy unless the output is an update of that very parameter.
Ints pair_donations(const Function& function);

}  // namespace lockstep::graph
