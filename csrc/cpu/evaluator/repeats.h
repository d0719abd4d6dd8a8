// Large values that a program makes twice. Autocast narrows a value again for each op that takes
// it, as the three projections of attention do, and autograd then holds each copy. And a tensor
// that is not contiguous is transposed into its storage and back between any two ops, which would
// keep them from one formula.
#pragma once

#include "cpu/evaluator/plan.h"

namespace lockstep::cpu::evaluator {

// The records, with the first of such values in place of the others.
std::vector<graph::Record> without_repeats(std::vector<graph::Record> records, Plan& plan);

}  // namespace lockstep::cpu::evaluator
