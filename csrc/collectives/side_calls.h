// Calls that run beside the device's queue, on a thread of their group's own. They neither wait for
// the calls of other groups nor hold them up, which lets a second thread use a group. The calls of
// one group still run in the order they were made, whichever way each runs.
#pragma once

#include "collectives/communicate.h"

namespace lockstep::collectives {

// Marks the calling thread as one that trains, as the main thread does. A rank has one order for
// the calls on xla tensors, so only such threads may record them.
void lead_this_thread();
bool is_leading_thread();

// Runs `task`, which returns the peer, after the earlier calls of the group.
std::shared_ptr<Pending> run_aside(const transport::Call& call, std::function<int()> task);

// Call this before `call` goes on the device's queue.
void follow_side_calls(const transport::Call& call);

// Runs `task`, which waits for a call, on a thread of its own.
void run_alone(std::function<void()> task);

// Waits for all of these.
void finish_side_calls();

}  // namespace lockstep::collectives
