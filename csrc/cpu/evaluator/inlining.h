// Autograd saves values that are a few multiplications away from another: a norm's scaled input, a
// product plus its bias. Writing such a value and reading it back takes longer than computing it in
// each formula that reads it, or a view of it.
#pragma once

#include "cpu/evaluator/plan.h"

namespace lockstep::cpu::evaluator {

// The records, in which each reader of such a value directly follows a copy of its own.
std::vector<graph::Record> with_cheap_values_inlined(std::vector<graph::Record> records,
                                                     const kernels::Loops& loops, Plan& plan);

}  // namespace lockstep::cpu::evaluator
