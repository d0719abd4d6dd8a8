// The CPU's first tier, which runs a graph at once and with no compiler.
//
// Nodes run in the order they were recorded, and a value is freed or overwritten at its last use.
// A node's bits depend on its operands' values alone: not on their strides, on what it is fused
// with, or on the number of threads. So they do not depend on where a graph is cut.
#pragma once

#include "cpu/evaluator/processor.h"
#include "graph/key.h"
#include "runtime/executable.h"

namespace lockstep::cpu::evaluator {

// See runtime::Platform::evaluator.
std::unique_ptr<runtime::Evaluator> make_evaluator(const Processor& processor,
                                                   const graph::Key& key,
                                                   std::span<const uint64_t> births);

}  // namespace lockstep::cpu::evaluator
