// The loops of one instruction set. ../loops.h says what each does.
#pragma once

#include "cpu/kernels/loops.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

Loop elementwise_loop(graph::Primitive primitive, graph::DType operand, graph::DType result);
Loop compare_loop(graph::Direction direction, graph::DType operand);
Loop transcendental_loop(graph::Primitive primitive);
void round_to_bfloat16(void* out, const void* a, const void* b, const void* c, int64_t count);
const Links* links_of(Loop loop);
Link link_through_loop();
int64_t run_chain(const Instruction* instructions, const Register* registers, int64_t count);
Folds folds(graph::Combiner combiner, graph::DType terms);
ScatterLoop scatter_loop(graph::Combiner combiner, graph::DType terms);
void add_indexed_rows(RowSums sums, int64_t first, int64_t last);

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
