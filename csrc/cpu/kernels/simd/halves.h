// Conversions of float16 by the processor, which the baseline lacks.
#pragma once

#include "cpu/kernels/simd/vector.h"

#if LOCKSTEP_LANES > 4
namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

using Halves [[gnu::vector_size(kLanes * sizeof(uint16_t))]] = uint16_t;

#if LOCKSTEP_LANES == 16
inline Vector from_halves(Halves x) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(x)); }
inline Halves to_halves(Vector x) {
  return Halves(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}
#else
inline Vector from_halves(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
inline Halves to_halves(Vector x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#endif

// As in `narrowed`, a NaN keeps only its sign.
inline Halves nearest_halves(Vector x) {
  return to_halves(x != x ? Vector((IntVector(x) & INT32_MIN) | 0x7fc00000) : x);
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
#endif
