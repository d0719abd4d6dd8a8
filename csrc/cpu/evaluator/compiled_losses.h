// Where XLA's code is far slower than the evaluator, so that a compile would slow a program down.
#pragma once

#include "cpu/evaluator/plan.h"

namespace lockstep::cpu::evaluator {

// In seconds of one run on one core. The plan is the key's.
double lost_by_compiling(const graph::Key& key, const Plan& plan);

}  // namespace lockstep::cpu::evaluator
