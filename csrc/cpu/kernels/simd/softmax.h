// The softmax of one row.
#pragma once

#include <cmath>

#include "cpu/kernels/simd/vector.h"
#include "cpu/kernels/vectorised.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

// The sum of a row's exponentials, once `top` is taken from each element.
struct RowTotal {
  float top, sum;
};

// `y` may be `x`.
inline RowTotal softmax_along(Softmax kind, const float* x, int64_t length, float* y) {
  float top = greatest(x, length);
  if (kind == Softmax::kSafe && top == -kInfinity) top = 0;
  const float sum = sum_along(length, [&](auto part) {
    // The next row, since memory would be idle during this pass.
    __builtin_prefetch(x + length + part.offset, 0, 2);
    const Vector weights = exp(part.get(x) - top);
    if (kind != Softmax::kLog) part.put(y, weights);
    return weights;
  });
  if (kind == Softmax::kLog) {
    along(length, [&, log = std::log(sum)](auto part) { part.put(y, part.get(x) - top - log); });
  } else if (sum != 0) {
    along(length, [&, share = 1 / sum](auto part) { part.put(y, part.get(y) * share); });
  }
  return {top, sum};
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
