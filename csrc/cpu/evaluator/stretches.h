// Which steps a crew stays together for. The library cannot share out its work while a crew has its
// threads.
#pragma once

#include "cpu/evaluator/plan.h"
#include "cpu/evaluator/processor.h"

namespace lockstep::cpu::evaluator {

struct Stretch {
  std::span<const Step> steps;
  // Elsewhere the odd pass that is shared out gathers a crew for itself.
  bool is_worth_a_crew;
};

bool needs_library_threads(const Processor& processor, const graph::Record& record);

// All the steps, in order.
std::vector<Stretch> stretches_of(const Plan& plan, const Processor& processor);

}  // namespace lockstep::cpu::evaluator
