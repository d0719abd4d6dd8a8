// The widths in which a device computes. Ops widen 16-bit floats before they multiply matrices, so
// as to sum in f32 as eager does.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

// Feeds products their narrow operands instead, which lets an accelerator use its 16-bit units. A
// convolution's result is narrowed too, as in eager on a GPU, since XLA would widen them again.
Function narrow_products(const Function& function);

// After that, has a matrix product round its own result. A library that is asked for f32 writes
// twice the bytes, and another pass then narrows them.
Function narrow_results(const Function& function);

// For a device whose fastest products have Precision::kHigh.
Function ask_for_fastest_products(const Function& function);

// For a device whose square root in f32 is approximate. That in f64 rounds to the nearest f32.
Function widen_roots(const Function& function);

}  // namespace lockstep::graph
