// Passes that work around what XLA's CPU compiler does slowly.
#pragma once

#include "graph/function.h"
#include "pjrt/plugin.h"

namespace lockstep::cpu {

// Rewrites the reductions that XLA does not vectorise. Where the function is partitioned among
// `devices`, those along a split dim are spared, since lanes would have it gathered.
graph::Function reduce_in_lanes(const graph::Function& function, int64_t devices = 0);

// Hands f32 matrix products, long sums and wide joins to Lockstep's kernels. A transposed factor is
// read where it lies. It also bounds what XLA fuses.
graph::Function call_kernels(const graph::Function& function);

// The part of that which is for one f32 product.
graph::Values matmul_by_kernel(const graph::Node& node, graph::Values operands);

// A graph::Unpack. Slicing a thousand scalars in the graph makes the compiler 15 times slower.
graph::Values unpack_by_kernel(const graph::Value& packed, std::span<const graph::Shape> shapes);

// Those that only these passes call.
void register_tuning_kernels(const pjrt::Plugin& plugin);

}  // namespace lockstep::cpu
