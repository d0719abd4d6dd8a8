// A call as StableHLO's own collectives, which XLA runs on NCCL or a TPU's interconnect.
#pragma once

#include "graph/collectives.h"
#include "transport/call.h"

namespace lockstep::collectives {

// Adds the call to the current device's chain of effects. It sends the elements of `inputs`, end to
// end, and fills values of the shapes in `outputs` likewise. A kAllToAll needs its `longest_block`.
graph::Values record_native_call(const transport::Call& call, const graph::Values& inputs,
                                 std::span<const graph::Shape> outputs);

}  // namespace lockstep::collectives
