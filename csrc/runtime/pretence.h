// Lets a laptop go through a script that is meant for large devices, to learn which programs they
// would get. Products and large arrays of floats are zeros, and take no time and no memory. The
// rest is computed, since lengths, masks and counters steer the script.
#pragma once

#include "runtime/peers.h"

namespace lockstep::runtime::pretence {

bool is_hollow(graph::Shape shape);

std::unique_ptr<Executable> make_executable(const Platform& platform,
                                            const graph::Function& function, const char* metric);

// The other ranks agree with every call. They send what this one does, and add nothing to a sum.
std::shared_ptr<Peers> make_peers();

// By a program's StableHLO, the most bytes that the device's arrays held at any of its launches.
std::map<std::string, int64_t> bytes_held_at_launches();

}  // namespace lockstep::runtime::pretence
