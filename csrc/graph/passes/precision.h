// Ops widen 16-bit floats before they multiply matrices, so as to sum in f32 as eager does.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

// Feeds products their narrow operands instead, which gives the same result and lets an accelerator
// use its 16-bit units.
Function narrow_products(const Function& function);

}  // namespace lockstep::graph
