// Pooling in plain StableHLO. Each function takes the arguments of its op, whose outputs have been
// declared, and the number of spatial dims.
#pragma once

#include "ops/lowering.h"

namespace lockstep::ops::windows {

void max_pool(Arguments arguments, Outputs& out, int64_t rank);
void adaptive_max_pool(Arguments arguments, Outputs& out, int64_t rank);
// Serves every kind of max pooling.
void max_pool_backward(Arguments arguments, Outputs& out, int64_t rank);

void average_pool(Arguments arguments, Outputs& out, int64_t rank);
void average_pool_backward(Arguments arguments, Outputs& out, int64_t rank);
void adaptive_average_pool(Arguments arguments, Outputs& out, int64_t rank);
void adaptive_average_pool_backward(Arguments arguments, Outputs& out, int64_t rank);

}  // namespace lockstep::ops::windows
