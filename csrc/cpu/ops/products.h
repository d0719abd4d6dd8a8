#pragma once

#include "cpu/ops/registry.h"

namespace lockstep::cpu {

// As kernels::kGroupedMatmul, for floats of up to 32 bits. Empty where ATen's is the quicker, which
// in float32 reaches only a third of some processors' peak.
Value grouped_product(Arguments left_right_and_ends);

}  // namespace lockstep::cpu
