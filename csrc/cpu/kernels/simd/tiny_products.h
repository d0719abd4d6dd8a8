// Many products of a few numbers each, as of rotations. A vector's lanes take one product each.
#pragma once

#include "cpu/kernels/simd/batch.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

bool are_tiny(const Batch& batch);
void multiply_batch_of_tiny(const FloatCall& call, const Batch& batch);

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
