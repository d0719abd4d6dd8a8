// Convolution by 3×3 taps in Winograd's way: a patch of 2×2 outputs takes 16 products in place of
// 36. Its factors are ±1 and halves alone, so it rounds about as much as the plain sum. Larger
// patches would not.
//
// It subtracts inputs from each other, which turns infinities into NaN. So a result that is not
// finite must be computed again in the plain way.
#pragma once

#include "cpu/kernels/simd/convolution.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

// Whether it applies and is the quicker. That depends on the shape alone.
bool suits_winograd(const Geometry& shape);

// Returns whether all targets are finite.
bool slide_by_winograd(const FloatCall& call, const Geometry& shape, const Weight& weight);

void sum_taps_by_winograd(const Geometry& shape, const WeightBlock& block);

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
