// Stable sorts of integers: indices, the experts of tokens, or the random bits of a permutation.
#pragma once

#include "cpu/evaluator/processor.h"

namespace lockstep::cpu::evaluator {

// The arrays are row-major, and `origins` is i64.
void sort_integers(const Processor& processor, const kernels::Array& x, const graph::op::Sort& how,
                   const kernels::Array& sorted, const kernels::Array& origins);

}  // namespace lockstep::cpu::evaluator
