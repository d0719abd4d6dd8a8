// XLA and LLVM treat floats as real numbers: (a / b) / b becomes a / (b * b), a division by a
// constant becomes a product, and a product is fused into some of the sums that use it but not into
// others, which gives it two values. No flag turns all of that off, and no barrier outlives it.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

// Makes every operation round as it was written. It multiplies the operands at risk by a one that
// the compiler cannot see, and hides the constants at risk. Both are appended to the scalars.
Function keep_roundings(const Function& function);

}  // namespace lockstep::graph
