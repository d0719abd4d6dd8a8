// Says why a program is not one that has been seen before.
#pragma once

#include <string>

#include "graph/trace.h"

namespace lockstep::runtime {

// What differs from the most similar of `earlier`, as in "input 3 was f32[32,128], now
// f32[17,128]". Of equally similar ones, the first counts.
std::string describe_difference(const graph::Key& key, std::span<const graph::Key* const> earlier);

}  // namespace lockstep::runtime
