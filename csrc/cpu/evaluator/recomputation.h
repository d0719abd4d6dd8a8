// Computing a cheap value twice, in place of holding it from the forward pass to the backward.
#pragma once

#include "cpu/evaluator/plan.h"

namespace lockstep::cpu::evaluator {

// Returns the records, in which those after place `fullest` use copies of large elementwise values
// from before it, made from what is held anyway. The plan gets the copies' fates and words.
std::vector<graph::Record> with_recomputation(std::span<const graph::Record> records,
                                              size_t fullest, const kernels::Loops& loops,
                                              Plan& plan);

}  // namespace lockstep::cpu::evaluator
