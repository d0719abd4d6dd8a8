// What a plan will take, reckoned from its shapes alone.
#pragma once

#include "cpu/evaluator/plan.h"
#include "cpu/evaluator/processor.h"
#include "runtime/executable.h"

namespace lockstep::cpu::evaluator {

runtime::Evaluator::Estimate estimate(const graph::Key& key, const Plan& plan,
                                      const Processor& processor);

// The most that a run holds beyond its arguments.
struct Peak {
  int64_t bytes = 0;
  // The first result of the step that reaches it.
  int32_t result = 0;
};
Peak find_peak(const Plan& plan);

}  // namespace lockstep::cpu::evaluator
