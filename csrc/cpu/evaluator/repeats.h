// Autocast casts a value anew for each op that takes it, as for each of attention's projections.
#pragma once

#include "cpu/evaluator/plan.h"

namespace lockstep::cpu::evaluator {

// The records, less those that narrow a large value as an earlier one has. Their users take that.
std::vector<graph::Record> without_repeated_casts(std::vector<graph::Record> records, Plan& plan);

}  // namespace lockstep::cpu::evaluator
