// XLA clamps an index that is out of range. To raise instead, a program also returns the extremes
// of every index that came from the user, and the launch thread inspects them.
#pragma once

#include <exception>

#include "graph/function.h"

namespace lockstep::runtime {

struct IndexCheck {
  // A std::out_of_range, or null if the indices were good.
  std::exception_ptr verdict(int64_t least, int64_t greatest) const;

  const char* op;
  int64_t lowest;
  int64_t highest;
};

std::vector<const graph::Node*> find_index_checks(const graph::Function& function);

// If `function` has checks, appends an output with the least and greatest index of each, in the
// order of find_index_checks.
graph::Function lower_index_checks(const graph::Function& function);

}  // namespace lockstep::runtime
