// Sums of rows, in an order that does not depend on the threads.
#pragma once

#include <span>

#include "cpu/kernels/simd/vector.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

// Blocks of this many rows are summed apart.
inline constexpr int64_t kSummedRows = 128;

// Adds `term(where a row starts, part)` of each row to `sums`.
template <class Term>
void add_rows(int64_t count, int64_t width, float* sums, const Term& term) {
  int64_t row = 0;
  for (; row + 4 <= count; row += 4) {
    along(width, [&](auto part) {
      const auto at = [&](int64_t i) { return term((row + i) * width, part); };
      part.put(sums, part.get(sums) + ((at(0) + at(1)) + (at(2) + at(3))));
    });
  }
  for (; row < count; ++row)
    along(width, [&](auto part) { part.put(sums, part.get(sums) + term(row * width, part)); });
}

// `shares` has rows as long as `total`, which are added in double.
void add_up(std::span<const float> shares, std::span<float> total);

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
