// A vocabulary's scores, their loss and its gradients, a block of rows at a time. So a language
// model never holds its largest value whole, unless the program keeps it. No bit changes.
#pragma once

#include "cpu/evaluator/plan.h"

namespace lockstep::cpu::evaluator {

std::vector<graph::Record> with_scores_in_blocks(std::vector<graph::Record> records,
                                                 const kernels::Loops& loops, Plan& plan);

}  // namespace lockstep::cpu::evaluator
