// The gradient of `x[:, i]` is zeros but for one window. A loop over `i` adds many of those up, and
// would pass over all of `x` for each.
#pragma once

#include "cpu/evaluator/plan.h"

namespace lockstep::cpu::evaluator {

// The records, with each such term of a large sum added within its window alone.
std::vector<graph::Record> with_sums_in_windows(std::vector<graph::Record> records, Plan& plan);

}  // namespace lockstep::cpu::evaluator
