// Replicas that are threads of one process. They meet in memory, and launch one executable.
#pragma once

#include "runtime/peers.h"

namespace lockstep::collectives {

// By rank.
std::vector<std::shared_ptr<runtime::Peers>> make_thread_peers(int count);

}  // namespace lockstep::collectives
