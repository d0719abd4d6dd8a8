// A GPU sorts by radix only if the comparison is a plain `<`, and floats' must also place NaN.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

// Sorts floats by unsigned integers that have the same order and the same ties.
Function sort_by_integers(const Function& function);

}  // namespace lockstep::graph
