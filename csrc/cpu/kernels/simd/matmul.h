// Matrix products on one thread.
#pragma once

#include "cpu/kernels/simd/tiles.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

// One of the two strides is 1.
template <class Element>
struct MatrixOf {
  const Element* at(int64_t row, int64_t column) const {
    return data + (row * row_stride) + (column * column_stride);
  }
  MatrixOf from(int64_t row, int64_t column) const {
    return {at(row, column), row_stride, column_stride};
  }
  MatrixOf transposed() const { return {data, column_stride, row_stride}; }

  const Element* data;
  int64_t row_stride;
  int64_t column_stride = 1;
};
using Matrix = MatrixOf<float>;

struct Sizes {
  int64_t rows;
  int64_t depth;
  int64_t columns;
};

// No size is 0.
void multiply(Matrix left, Matrix right, Sizes sizes, float* out, int64_t out_stride,
              bool accumulate = false);

// The same, faster where the left has no more than kThin rows. The right is float or BFloat16.
template <class Element>
void multiply_thin(Matrix vectors, MatrixOf<Element> matrix, Sizes sizes, float* out,
                   int64_t row_stride, int64_t column_stride, bool accumulate = false);

// The same for small operands, which it packs neither of. The right's rows are contiguous, and are
// read on to the end of their last vector.
void multiply_in_cache(Matrix left, Matrix right, Sizes sizes, float* out, int64_t out_stride,
                       bool accumulate = false);

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
