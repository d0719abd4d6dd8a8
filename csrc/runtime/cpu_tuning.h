// What XLA's CPU compiler needs in order to be right and fast.
#pragma once

#include "graph/function.h"
#include "pjrt/client.h"

namespace lockstep::runtime {

pjrt::Options cpu_compiler_options();
// XLA's usual order of work overlaps collectives with computing, but runs independent passes of a
// loop side by side, and holds the values of all. These options order for memory instead.
pjrt::Options lean_cpu_compiler_options();

// Rewrites the reductions that XLA's CPU compiler does not vectorise.
graph::Function tune_for_cpu(const graph::Function& function);

// Hands f32 matrix products and long sums to Lockstep's kernels. A transposed factor is read where
// it lies. It also bounds what XLA fuses.
graph::Function call_kernels(const graph::Function& function);

}  // namespace lockstep::runtime
