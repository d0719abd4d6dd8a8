#include "cpu/kernels/simd/matmul.h"

#include <unistd.h>

#include <numeric>

#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/numbers.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// Of a block of the right operand. It decides the order of the sums, and so is the same on every
// processor.
constexpr int64_t kMostDepth = 256;
constexpr int64_t kStripRows = 16 * kTileRows;

// A block takes half of the L2 cache.
int64_t most_columns() {
  static const int64_t bytes = std::clamp(sysconf(_SC_LEVEL2_CACHE_SIZE), 1L << 19, 1L << 21);
  return bytes / 2 / (kMostDepth * int64_t{sizeof(float)});
}

// The sums are then taken in the same order as with it.
bool needs_no_packing(Matrix left, Matrix right, Sizes sizes) {
  constexpr int64_t kSmall = 1 << 14;
  const int64_t of_left =
      left.column_stride == 1 ? sizes.rows * sizes.depth : sizes.depth * left.column_stride;
  return right.column_stride == 1 && sizes.columns % kLanes == 0 && sizes.depth <= kMostDepth &&
         std::max(of_left, sizes.depth * right.row_stride) <= kSmall;
}

void multiply_block(Matrix left, const Panels& panels, Sizes sizes, float* out, int64_t out_stride,
                    bool accumulate) {
  if (left.column_stride != 1) {
    for (int64_t first = 0; first < sizes.rows; first += kStripRows) {
      const Strips strips(std::min(kStripRows, sizes.rows - first), sizes.depth);
      for (int64_t k = 0; k < sizes.depth; ++k) strips.put_column(k, left.at(first, k));
      strips.multiply(panels, out + (first * out_stride), out_stride, accumulate);
    }
    return;
  }
  const Run all{0, 0, sizes.depth};
  for (int64_t first = 0; first < sizes.rows; first += kTileRows) {
    Rows rows{.count = std::min(kTileRows, sizes.rows - first)};
    for (int64_t i = 0; i < rows.count; ++i) {
      rows.left[i] = left.at(first + i, 0);
      rows.out[i] = out + ((first + i) * out_stride);
    }
    multiply(rows, {&all, 1}, panels, accumulate);
  }
}

// Into how many parts to cut the rows, if there are that many in all. A part reads all of its rows
// of the left and its columns of the right, and so should be square.
int64_t cuts_of_rows(Sizes sizes, int64_t count) {
  const auto edges = [&](int64_t cuts) {
    return (sizes.rows / cuts) + (sizes.columns * cuts / count);
  };
  int64_t best = 1;
  for (int64_t cuts = 2; cuts <= count; ++cuts) {
    if (count % cuts == 0 && edges(cuts) <= edges(best)) best = cuts;
  }
  return best;
}

// Matrix `index` of a batch, whose strides are those of the batch's dims and then its own two.
template <class Element>
MatrixOf<Element> nth_matrix(const Element* data, std::span<const int64_t> strides,
                             std::span<const int64_t> batch, int64_t index) {
  for (size_t dim = batch.size(); dim-- > 0; index /= batch[dim])
    data += (index % batch[dim]) * strides[dim];
  return {data, strides[batch.size()], strides.back()};
}

// Either side of the product may be the thin one. The other is shared out among the threads.
void multiply_batch_of_thin(const FloatCall& call, Sizes sizes, int64_t count) {
  const auto batch = call.results[0].dims.first(call.results[0].dims.size() - 2);
  const MatmulParameters given = MatmulParameters::decode(call.parameters);
  const int64_t length = std::max(sizes.rows, sizes.columns);
  const int64_t wanted = call.task_count(count * length * sizes.depth);
  const int64_t share = round_up(parts(length, parts(wanted, count)), kLanes);
  const int64_t shares = parts(length, share);
  call.for_each(count * shares, wanted > 1, [&](int64_t task) {
    const int64_t first = task % shares * share;
    const Sizes part{std::min(sizes.rows, sizes.columns), sizes.depth,
                     std::min(share, length - first)};
    const Matrix left = nth_matrix(call.in(0), given.left_strides, batch, task / shares);
    const auto right_of = [&](const auto* data) {
      return nth_matrix(data, given.right_strides, batch, task / shares);
    };
    float* const out = call.out(0) + (task / shares * sizes.rows * sizes.columns);
    if (call.operands[1].dtype == graph::DType::kBF16) {
      const auto right = right_of(reinterpret_cast<const BFloat16*>(call.operands[1].data));
      multiply_thin(left, right.from(0, first), part, out + first, sizes.columns, 1);
    } else if (sizes.rows <= sizes.columns) {
      multiply_thin(left, right_of(call.in(1)).from(0, first), part, out + first, sizes.columns, 1);
    } else {
      multiply_thin(right_of(call.in(1)).transposed(), left.from(first, 0).transposed(), part,
                    out + (first * sizes.columns), 1, sizes.columns);
    }
  });
}

}  // namespace

void multiply(Matrix left, Matrix right, Sizes sizes, float* out, int64_t out_stride,
              bool accumulate) {
  if (needs_no_packing(left, right, sizes)) {
    multiply_in_cache(left, right, sizes, out, out_stride, accumulate);
    return;
  }
  const int64_t width = even_block(sizes.columns, most_columns(), kPanelWidth);
  const int64_t most_depth = even_block(sizes.depth, kMostDepth);
  for (int64_t column = 0; column < sizes.columns; column += width) {
    for (int64_t first = 0; first < sizes.depth; first += most_depth) {
      const int64_t depth = std::min(most_depth, sizes.depth - first);
      const Panels panels(depth, std::min(width, sizes.columns - column));
      if (right.column_stride == 1) {
        for (int64_t k = 0; k < depth; ++k) panels.put_row(k, right.at(first + k, column));
      } else {
        panels.put_columns(right.at(first, column), right.column_stride, depth,
                           [](int64_t k) { return k; });
      }
      multiply_block(left.from(0, first), panels, {sizes.rows, depth}, out + column, out_stride,
                     accumulate || first > 0);
    }
  }
}

void matmul(const FloatCall& call) {
  const std::span<const int64_t> dims = call.results[0].dims;
  const std::span<const int64_t> batch = dims.first(dims.size() - 2);
  const auto [depth, left_strides, right_strides] = MatmulParameters::decode(call.parameters);
  const auto [left, right] = call.inputs<2>();
  const Sizes sizes{dims[batch.size()], depth, dims.back()};
  const int64_t count = call.results[0].size() / (sizes.rows * sizes.columns);
  if (call.operands[1].dtype == graph::DType::kBF16 ||
      (std::min(sizes.rows, sizes.columns) <= kThin && depth >= 4 * kLanes)) {
    multiply_batch_of_thin(call, sizes, count);
    return;
  }

  const int64_t wanted = call.task_count(call.results[0].size() * sizes.depth / kTermsPerElement);
  const int64_t threads = wanted > 1 ? std::min(wanted, call.caller.thread_count()) : 1;
  const int64_t cuts = threads / std::gcd(threads, count);
  const int64_t row_cuts = cuts_of_rows(sizes, cuts);
  const int64_t height = round_up(parts(sizes.rows, row_cuts), kTileRows);
  const int64_t width = round_up(parts(sizes.columns, cuts / row_cuts), kPanelWidth);
  const int64_t across = parts(sizes.columns, width);
  const int64_t down = parts(sizes.rows, height);
  call.for_each(count * down * across, wanted > 1, [&](int64_t task) {
    const int64_t index = task / (down * across);
    const int64_t row = task / across % down * height;
    const int64_t column = task % across * width;
    multiply(
        nth_matrix(left, left_strides, batch, index).from(row, 0),
        nth_matrix(right, right_strides, batch, index).from(0, column),
        {std::min(height, sizes.rows - row), sizes.depth, std::min(width, sizes.columns - column)},
        call.out(0) + (((index * sizes.rows) + row) * sizes.columns) + column, sizes.columns);
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
