// Which custom calls of the effect chain leave a program something to compute while they wait.
#pragma once

#include <unordered_set>

#include "graph/function.h"

namespace lockstep::graph {

// Those for which the function has work that neither feeds the call nor needs its results.
std::unordered_set<const Node*> find_overlapping_calls(const Function& function);

}  // namespace lockstep::graph
