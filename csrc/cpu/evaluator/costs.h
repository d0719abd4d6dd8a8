// What a plan will take, reckoned from its shapes alone.
#pragma once

#include "cpu/evaluator/plan.h"
#include "runtime/executable.h"

namespace lockstep::cpu::evaluator {

runtime::Evaluator::Estimate estimate(const Plan& plan);

// The most that a run holds beyond its arguments.
int64_t peak_bytes(const Plan& plan);

}  // namespace lockstep::cpu::evaluator
