// What XLA's CPU compiler needs in order to be right and fast.
#pragma once

#include "graph/function.h"
#include "pjrt/client.h"

namespace lockstep::runtime {

pjrt::Options cpu_compiler_options();

// Rewrites the reductions that XLA's CPU compiler does not vectorise.
graph::Function tune_for_cpu(const graph::Function& function);

// Hands f32 matrix products and long sums to Lockstep's kernels. A transposed factor is read where
// it lies.
graph::Function call_kernels(const graph::Function& function);

}  // namespace lockstep::runtime
