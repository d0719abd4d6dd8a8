// Attention of one query for each head, as in generating a token. It reads the keys and the values
// once for all the heads that share them, where they lie and also in 16 bits.
#pragma once

#include "cpu/kernels/simd/attention_problem.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

// Without dropout. A head's bits do not depend on how many share its keys.
void attend_with_lone_queries(const Problem& problem);

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
