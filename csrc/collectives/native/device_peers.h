// Replicas in several processes. They meet in a small all-gather on their devices, and use the
// job's store only when they wait for long, fail or leave.
//
// The all-gather would wait for the programs before it, and leave the device idle. So the members
// also tell each other, just ahead of each program, which one they have queued next. If all have
// queued the same, that is its meeting.
#pragma once

#include "pjrt/key_value.h"
#include "runtime/peers.h"

namespace lockstep::collectives {

std::shared_ptr<runtime::Peers> make_device_peers(int rank, int device, pjrt::KeyValueStore store);

}  // namespace lockstep::collectives
