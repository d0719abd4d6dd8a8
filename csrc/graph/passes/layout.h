// A compile-time pass that lets transposes cancel.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

// Moves each transpose past the elementwise ops and reductions that follow it. A channels-last
// activation thus stays channels-last from one convolution to the next, although the ops between
// them were recorded in PyTorch's dim order.
Function sink_transposes(const Function& function);

}  // namespace lockstep::graph
