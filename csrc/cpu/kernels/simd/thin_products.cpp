// Products with a few vectors, as in generating a token. The matrix is read once, where it lies.
//
// Both of its layouts give the same bits: term k of a sum goes into lane k % kLanes, and the lanes
// are then combined by halves.

#include <immintrin.h>

#include "cpu/kernels/simd/matmul.h"
#include "cpu/kernels/simd/numbers.h"
#include "cpu/kernels/vectorised.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

constexpr int64_t kGroup = 4;
constexpr int64_t kVectorsAtOnce = kLanes == 16 ? 4 : 2;

// Left to itself, the compiler might fuse these in one loop and not in the other.
[[gnu::always_inline]] inline Vector add_product(Vector sum, Vector a, Vector b) {
#if LOCKSTEP_LANES == 16
  return _mm512_fmadd_ps(a, b, sum);
#elif LOCKSTEP_LANES == 8
  return _mm256_fmadd_ps(a, b, sum);
#else
  return sum + (a * b);
#endif
}

// The product of `vectors` [count, depth], which are packed, and `matrix` [length, depth].
template <class Element>
struct Product {
  void put(int64_t vector, int64_t row, float sum) const {
    float& place = out[(vector * vector_step) + (row * row_step)];
    place = accumulates ? place + sum : sum;
  }

  const float* vectors;
  MatrixOf<Element> matrix;
  int64_t count, length, depth;
  float* out;
  int64_t vector_step, row_step;
  bool accumulates;
};

// The rows of a group lie far apart, so that each follows on from the last group's. The processor
// fetches such long streams a quarter faster than it does when told to. But it would wait while
// further vectors pass over them, so each such pass fetches `kFetched` rows of the next group.
template <int64_t kVectors, int64_t kFetched, class Element>
void dot_with_rows(const Product<Element>& product, int64_t first_vector, int64_t first_row,
                   int64_t first_fetched) {
  const auto row_at = [&](int64_t j) { return first_row + (j * parts(product.length, kGroup)); };
  const auto start_of = [&](int64_t row) {
    return product.matrix.at(std::min(row, product.length - 1), 0);
  };
  std::array<const Element*, kGroup> rows;
  for (int64_t j = 0; j < kGroup; ++j) rows[j] = start_of(row_at(j));
  std::array<const Element*, kFetched> next;
  for (const Element*& row : next) row = start_of(row_at(first_fetched++) + 1);
  const float* const vectors = product.vectors + (first_vector * product.depth);
  const int64_t depth = product.depth;
  std::array<std::array<Vector, kLanes>, parts(kVectors * kGroup, kLanes)> sums{};
  along(depth, [&](auto part) __attribute__((always_inline)) {
    for (const Element* row : next) __builtin_prefetch(row + part.offset, 0, 2);
#pragma GCC unroll 4
    for (int64_t j = 0; j < kGroup; ++j) {
      const Vector terms = terms_at(part, rows[j]);
#pragma GCC unroll 4
      for (int64_t i = 0; i < kVectors; ++i) {
        Vector& sum = sums[i * kGroup / kLanes][((i * kGroup) + j) % kLanes];
        sum = add_product(sum, part.get(vectors + (i * depth)), terms);
      }
    }
  });
  std::array<float, sums.size() * kLanes> totals;
#pragma GCC unroll 2
  for (size_t i = 0; i < sums.size(); ++i) store(&totals[i * kLanes], sum_each(sums[i]));
  for (int64_t j = 0; j < kGroup && row_at(j) < product.length; ++j) {
    for (int64_t i = 0; i < kVectors; ++i)
      product.put(first_vector + i, row_at(j), totals[(i * kGroup) + j]);
  }
}

template <class Element>
void multiply_by_rows(const Product<Element>& product) {
  static constexpr auto kKernels = []<size_t... I>(std::index_sequence<I...>) {
    return std::array{&dot_with_rows<(I % kVectorsAtOnce) + 1, I / kVectorsAtOnce, Element>...};
  }(std::make_index_sequence<kVectorsAtOnce*((kGroup / 2) + 1)>());
  struct Pass {
    typename decltype(kKernels)::value_type kernel;
    int64_t first_vector, first_fetched;
  };
  const int64_t count = parts(product.count, kVectorsAtOnce);
  std::array<Pass, parts(kMostVectors, kVectorsAtOnce)> passes;
  for (int64_t i = 0; i < count; ++i) {
    const auto share = [&](int64_t total) {
      return (total * (i + 1) / count) - (total * i / count);
    };
    const int64_t fetched = count > 1 ? share(kGroup) : 0;
    passes.at(i) = {kKernels[(fetched * kVectorsAtOnce) + share(product.count) - 1],
                    product.count * i / count, kGroup * i / count};
  }
  for (int64_t row = 0; row < parts(product.length, kGroup); ++row) {
    for (const Pass& pass : std::span(passes).first(count))
      pass.kernel(product, pass.first_vector, row, pass.first_fetched);
  }
}

// Adds that many of a lane's terms, from term `k` on, for `width` rows from `first_row`.
template <int64_t kTerms, class Element>
void add_columns(const Product<Element>& product, int64_t k, int64_t first_row, int64_t width,
                 float* sums) {
  std::array<const Element*, kTerms> columns;
  for (int64_t t = 0; t < kTerms; ++t) columns[t] = product.matrix.at(first_row, k + (t * kLanes));
  for (int64_t i = 0; i < product.count; ++i, sums += round_up(width, kLanes)) {
    std::array<Vector, kTerms> factors;
    for (int64_t t = 0; t < kTerms; ++t)
      factors[t] = splat(product.vectors[(i * product.depth) + k + (t * kLanes)]);
    // As with rows, memory would wait while further vectors pass over these.
    const Element* const next =
        product.matrix.at(first_row, k + ((kTerms + (i % kTerms)) * kLanes));
    const bool fetches = i < kTerms && product.count > 2;
    along(width, [&](auto part) {
      if (fetches) __builtin_prefetch(next + part.offset, 0, 2);
      Vector sum = load(sums + part.offset);
#pragma GCC unroll 4
      for (int64_t t = 0; t < kTerms; ++t)
        sum = add_product(sum, factors[t], terms_at(part, columns[t]));
      store(sums + part.offset, sum);
    });
  }
}

template <class Element>
void multiply_by_columns(const Product<Element>& product) {
  thread_local Scratch scratch;
  const int64_t most = even_block(product.length, 4096 / product.count, kLanes);
  for (int64_t row = 0; row < product.length; row += most) {
    const int64_t width = std::min(most, product.length - row);
    const int64_t padded = round_up(width, kLanes);
    const int64_t size = product.count * padded;
    float* const lanes = scratch.take(kLanes * size);
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      float* const sums = lanes + (lane * size);
      std::fill_n(sums, size, 0);
      int64_t k = lane;
      for (; k + ((kGroup - 1) * kLanes) < product.depth; k += kGroup * kLanes)
        add_columns<kGroup>(product, k, row, width, sums);
      for (; k < product.depth; k += kLanes) add_columns<1>(product, k, row, width, sums);
    }
    for (int64_t half = kLanes / 2 * size; half >= size; half /= 2) {
      for (int64_t i = 0; i < half; i += kLanes)
        store(lanes + i, load(lanes + i) + load(lanes + half + i));
    }
    for (int64_t i = 0; i < product.count; ++i) {
      for (int64_t j = 0; j < width; ++j) product.put(i, row + j, lanes[(i * padded) + j]);
    }
  }
}

}  // namespace

template <class Element>
void multiply_thin(Matrix vectors, MatrixOf<Element> matrix, Sizes sizes, float* out,
                   int64_t row_stride, int64_t column_stride, bool accumulate) {
  for (; sizes.rows > kMostVectors; sizes.rows -= kMostVectors) {
    multiply_thin(vectors, matrix, {kMostVectors, sizes.depth, sizes.columns}, out, row_stride,
                  column_stride, accumulate);
    vectors = vectors.from(kMostVectors, 0);
    out += kMostVectors * row_stride;
  }
  // Long sums are taken in blocks, so that rounding errors do not grow with the length.
  constexpr int64_t kBlock = 8192;
  thread_local Scratch scratch;
  for (int64_t first = 0; first < sizes.depth; first += kBlock) {
    const int64_t depth = std::min(kBlock, sizes.depth - first);
    float* const packed = scratch.take(sizes.rows * depth);
    for (int64_t i = 0; i < sizes.rows; ++i) {
      for (int64_t k = 0; k < depth; ++k) packed[(i * depth) + k] = *vectors.at(i, first + k);
    }
    const Product<Element> product{packed,
                                   matrix.from(first, 0).transposed(),
                                   sizes.rows,
                                   sizes.columns,
                                   depth,
                                   out,
                                   row_stride,
                                   column_stride,
                                   accumulate || first > 0};
    product.matrix.column_stride == 1 ? multiply_by_rows(product) : multiply_by_columns(product);
  }
}

template void multiply_thin(Matrix, Matrix, Sizes, float*, int64_t, int64_t, bool);
template void multiply_thin(Matrix, MatrixOf<BFloat16>, Sizes, float*, int64_t, int64_t, bool);
template void multiply_thin(Matrix, MatrixOf<Half>, Sizes, float*, int64_t, int64_t, bool);

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
