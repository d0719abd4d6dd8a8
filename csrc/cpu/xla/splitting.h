// How the CPU's kernels are split among the devices of a partitioned program.
#pragma once

#include "graph/function.h"

namespace lockstep::cpu {

// What call_kernels is to other programs.
graph::Function call_kernels_per_device(const graph::Function& function, int64_t devices);

}  // namespace lockstep::cpu
