// A collective as a node of a CPU program: an asynchronous host call that a communication thread
// serves while the program goes on computing.
#pragma once

#include "graph/node.h"
#include "pjrt/plugin.h"
#include "transport/call.h"

namespace lockstep::collectives {

// All-reduce and broadcast update their inputs.
bool is_in_place(const transport::Call& call);

// Adds the call to the device's chain of effects. It sends the elements of `inputs`, end to end,
// and fills values of the shapes in `outputs` likewise.
graph::Values record_host_call(const transport::Call& call, graph::Values inputs,
                               std::vector<graph::Shape> outputs);

void register_collective_kernel(const pjrt::Plugin& plugin);

}  // namespace lockstep::collectives
