// AVX-512's instructions for bfloat16, which add the products of two pairs of numbers to each lane
// of floats. A pair is packed and moved as if it were one float. They flush denormals.
//
// They are in assembly, so that the rest of this build runs on processors that lack them.
#pragma once

#include "cpu/kernels/simd/matmul.h"
#include "cpu/kernels/simd/numbers.h"

#if LOCKSTEP_LANES == 16

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

// How many numbers a vector of pairs holds.
inline constexpr int64_t kNarrowLanes = 2 * kLanes;

// The numbers of `low` and then those of `high`.
inline Vector rounded(Vector low, Vector high) {
  Vector pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(low), "v"(high));
  return pairs;
}

inline __mmask32 first_narrow_lanes(int64_t count) {
  return _bzhi_u32(~0U, std::min(count, kNarrowLanes));
}

// As many of `count` numbers as fit, and zeros after them.
inline Vector load_narrow(const BFloat16* from, int64_t count) {
  return std::bit_cast<Vector>(_mm512_maskz_loadu_epi16(first_narrow_lanes(count), from));
}

inline Vector load_narrow(const float* from, int64_t count) {
  const __mmask32 mask = first_narrow_lanes(count);
  return rounded(_mm512_maskz_loadu_ps(mask, from),
                 _mm512_maskz_loadu_ps(mask >> kLanes, from + kLanes));
}

inline void store_narrow(BFloat16* to, int64_t count, Vector numbers) {
  _mm512_mask_storeu_epi16(to, first_narrow_lanes(count), std::bit_cast<__m512i>(numbers));
}

// Pairs each number of `a` with that of `b`, from number kFirst on.
template <int kFirst>
Vector zipped(Vector a, Vector b) {
  using Shorts [[gnu::vector_size(sizeof(Vector))]] = int16_t;
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return std::bit_cast<Vector>(
        __builtin_shufflevector(std::bit_cast<Shorts>(a), std::bit_cast<Shorts>(b),
                                (kFirst + (I / 2) + (I % 2 * kNarrowLanes))...));
  }(std::make_integer_sequence<int, kNarrowLanes>());
}

// The pairs that rows `k` and `k + 1` make in the first kNarrowLanes of `columns`.
template <class Element>
std::array<Vector, 2> paired_rows(MatrixOf<Element> matrix, int64_t k, int64_t rows,
                                  int64_t columns) {
  const Vector even = load_narrow(matrix.at(k, 0), columns);
  const Vector odd = k + 1 < rows ? load_narrow(matrix.at(k + 1, 0), columns) : Vector{};
  return {zipped<0>(even, odd), zipped<kLanes>(even, odd)};
}

// As Floats. Its functions arrange contiguous rows for sums that run along them or down their
// columns, with a zero in a last odd pair. They fill the room's rows in steps of kNarrowLanes.
struct Pairs {
  using Element = BFloat16;
  static constexpr int64_t kNumbers = 2;

  [[gnu::always_inline]] static Vector add_product(Vector sum, Vector a, Vector b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }

  template <class Number>
  static Matrix along_rows(MatrixOf<Number> from, int64_t rows, int64_t columns, Target room) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < columns; i += kNarrowLanes)
        store(room.at(row) + (i / 2), load_narrow(from.at(row, i), columns - i));
    }
    return room.read();
  }

  template <class Number>
  static Matrix down_columns(MatrixOf<Number> from, int64_t rows, int64_t columns, Target room) {
    for (int64_t row = 0; row < rows; row += 2) {
      for (int64_t i = 0; i < columns; i += kNarrowLanes) {
        const auto [low, high] = paired_rows(from.from(0, i), row, rows, columns - i);
        store(room.at(row / 2) + i, low);
        store(room.at(row / 2) + i + kLanes, high);
      }
    }
    return room.read();
  }
};

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA

#endif
