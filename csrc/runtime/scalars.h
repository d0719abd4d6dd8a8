// A step's scalars reach its program as one buffer of 64-bit words.
#pragma once

#include "graph/function.h"
#include "pjrt/plugin.h"

namespace lockstep::runtime {

graph::Shape packed_scalars_shape(size_t count);

// If `function` has scalars, appends a parameter that holds them all.
graph::Function bind_scalars(const graph::Function& function, bool use_host_kernel);

void register_scalar_kernel(const pjrt::Plugin& plugin);

}  // namespace lockstep::runtime
