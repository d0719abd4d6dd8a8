// Which host calls of the effect chain leave a program something to compute while they wait.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

// Gives each custom call that takes a token one last parameter: 1 if the function has work that
// neither feeds the call nor needs its results, or else 0.
Function mark_overlaps(const Function& function);

}  // namespace lockstep::graph
