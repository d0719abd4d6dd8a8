// XLA fuses like work on the weights of all layers into one kernel. With sharded weights the first
// layer would then wait for every gather, and all the gathered weights would be held at once.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

// Keeps what an all-gather brings from being used before the last product that its first product
// needs anyway. The gather itself may still run beside earlier ones. Appends a scalar that is true.
Function pace_gathers(const Function& function);

}  // namespace lockstep::graph
