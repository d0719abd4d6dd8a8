// Matrix products on one thread.
#pragma once

#include "cpu/kernels/simd/halves.h"
#include "cpu/kernels/simd/numbers.h"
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
  Lookahead lookahead(int64_t rows, int64_t columns) const {
    return column_stride == 1 ? Lookahead(data, row_stride, rows, columns)
                              : Lookahead(data, column_stride, columns, rows);
  }

  const Element* data;
  int64_t row_stride;
  int64_t column_stride = 1;
};
using Matrix = MatrixOf<float>;

// As `part.get`, for each kind of element.
Vector terms_at(auto part, const float* row) { return part.get(row); }

Vector terms_at(auto part, const BFloat16* row) {
#if LOCKSTEP_LANES == 16
  const __m256i bits = _mm256_maskz_loadu_epi16((1U << part.count) - 1, row + part.offset);
  const auto wide = std::bit_cast<IntVector>(_mm512_maskz_cvtepu16_epi32(0xffff, bits));
#else
  using Narrow [[gnu::vector_size(kLanes * sizeof(BFloat16))]] = uint16_t;
  Narrow bits{};
  std::memcpy(&bits, row + part.offset, part.count * sizeof(BFloat16));
  const IntVector wide = __builtin_convertvector(bits, IntVector);
#endif
  return std::bit_cast<Vector>(wide << 16);
}

Vector terms_at(auto part, const Half* row) {
#if LOCKSTEP_LANES == 16
  return from_halves(Halves(_mm256_maskz_loadu_epi16((1U << part.count) - 1, row + part.offset)));
#else
  std::array<Half, kLanes> narrow{};
  std::copy_n(row + part.offset, part.count, narrow.begin());
#if LOCKSTEP_LANES == 8
  return from_halves(std::bit_cast<Halves>(narrow));
#else
  return Vector{widened(narrow[0]), widened(narrow[1]), widened(narrow[2]), widened(narrow[3])};
#endif
#endif
}

// As `part.put`.
void put_terms(auto part, float* row, Vector x) { part.put(row, x); }

void put_terms(auto part, BFloat16* row, Vector x) {
  std::array<BFloat16, kLanes> narrow;
#pragma omp simd
  for (int64_t i = 0; i < kLanes; ++i) narrow[i] = narrowed<BFloat16>(x[i]);
  std::copy_n(narrow.begin(), part.count, row + part.offset);
}

// Rows to be written.
struct Target {
  float* at(int64_t row) const { return data + (row * stride); }
  Matrix read() const { return {data, stride}; }

  float* data;
  int64_t stride;
};

// Terms that are one float each, and so need no arranging. pairs.h has the other kind.
struct Floats {
  using Element = float;
  static constexpr int64_t kNumbers = 1;

  [[gnu::always_inline]] static Vector add_product(Vector sum, Vector a, Vector b) {
    return sum + (a * b);
  }
  static Matrix along_rows(Matrix from, int64_t /*rows*/, int64_t /*columns*/, Target /*room*/) {
    return from;
  }
  static Matrix down_columns(Matrix from, int64_t /*rows*/, int64_t /*columns*/, Target /*room*/) {
    return from;
  }
};

struct Sizes {
  int64_t rows;
  int64_t depth;
  int64_t columns;
};

// No size is 0.
void multiply(Matrix left, Matrix right, Sizes sizes, float* out, int64_t out_stride,
              bool accumulate = false);

// The right operand of many products of up to `sizes.rows`, which threads may share. They get the
// bits that `multiply` gives.
class RepeatedFactor {
 public:
  RepeatedFactor(Matrix right, Sizes sizes, int64_t uses);
  RepeatedFactor(const RepeatedFactor&) = delete;

  // Both are dense.
  void add_product(const float* left, int64_t rows, float* out) const;

 private:
  struct Block {
    Panels panels;
    int64_t first, depth, column;
  };

  Matrix right_;
  Sizes sizes_;
  Scratch memory_;
  std::vector<Block> blocks_;
};

// As `multiply`, faster where the left has few rows. The right is float, BFloat16 or Half.
template <class Element>
void multiply_thin(Matrix vectors, MatrixOf<Element> matrix, Sizes sizes, float* out,
                   int64_t row_stride, int64_t column_stride, bool accumulate = false);

// The same for small operands, which it packs neither of. The right's rows are contiguous and
// distinct, and are read on to the end of their last vector. The depth counts numbers, and not
// terms.
template <class Terms = Floats>
void multiply_in_cache(Matrix left, Matrix right, Sizes sizes, float* out, int64_t out_stride,
                       bool accumulate = false);

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
