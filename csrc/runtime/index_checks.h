// XLA clamps an index that is out of range. To raise instead, a program also returns the extremes
// of every index that came from the user, and the launch thread inspects them.
#pragma once

#include <exception>

#include "graph/collectives.h"
#include "pjrt/plugin.h"

namespace lockstep::runtime {

struct IndexCheck {
  // Null if all was well. A bad index gives a std::out_of_range.
  std::exception_ptr verdict(int64_t least, int64_t greatest) const;

  // As a kCheckIndex node holds them.
  std::string name;
  graph::Ints range;
};

std::vector<const graph::Node*> find_index_checks(const graph::Function& function);

// If `function` has checks, appends an output with the least and greatest index of each, in the
// order of find_index_checks.
//
// That is too late for a collective, whose peers would already have numbers made from a clamped
// index. So each is preceded by a guard, which reports the checks that it depends on at once.
graph::Function lower_index_checks(const graph::Function& function);

// For native collectives, which no guard can stop. The extremes are taken over all members of
// `call`, so that each of them raises.
graph::Function lower_index_checks(const graph::Function& function, graph::Collective call);

// `stop_effects` must make the collectives that follow fail.
void register_guard_kernel(const pjrt::Plugin& plugin,
                           std::function<void(const std::string&)> stop_effects);

// What a guard found since the last call, if anything.
std::exception_ptr take_guard_verdict();

}  // namespace lockstep::runtime
