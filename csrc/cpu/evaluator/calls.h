// The nodes that a kernel or the library computes.
#pragma once

#include <future>

#include "cpu/evaluator/processor.h"
#include "cpu/evaluator/strided.h"
#include "graph/key.h"

namespace lockstep::cpu::evaluator {

// Every result has elements.
Strided dot(const Processor& processor, Strided left, Strided right, const graph::op::Dot& how,
            graph::Shape shape);
// For a sort, an FFT, or an elementwise node that has no loop. Only integers are sorted without it.
Arrays call_library(const Processor& processor, const graph::Record& record, Arrays& operands);

struct CalledKernel {
  Arrays results;
  // Valid if the kernel has returned before its work was done. The operands must be kept till then.
  std::future<void> completion;
};

// A kernel with an effect is told whether there is other work to do while it waits.
CalledKernel call_kernel(const Processor& processor, const graph::Record& record, Arrays& operands,
                         bool has_other_work);

}  // namespace lockstep::cpu::evaluator
