// The device's random stream, with the very bits that its graph gives.
#pragma once

#include <span>

#include "cpu/kernels/call.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

// As kUniform, for every `stride`th number from `first` on.
void draw_uniform(const Array& draws, int64_t first, std::span<float> out, int64_t stride = 1);

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
