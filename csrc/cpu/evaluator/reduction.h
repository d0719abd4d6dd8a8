// Reductions whose results depend on the terms and dims alone, and not on strides or threads.
//
// A result's terms are numbered in row-major order, or if they are integers as they lie, and cut
// into blocks. Those of a block are dealt out to lanes in turn, the lanes are combined by halves,
// and the blocks from first to last.
#pragma once

#include "cpu/evaluator/formula.h"
#include "cpu/evaluator/processor.h"

namespace lockstep::cpu::evaluator {

// The terms are the formula's values, of which there are some, and `dims` are theirs.
Strided reduce(const Processor& processor, const Formula& formula, Arrays& leaves, IntSpan dims,
               const graph::op::Reduce& how, graph::Shape shape);

}  // namespace lockstep::cpu::evaluator
