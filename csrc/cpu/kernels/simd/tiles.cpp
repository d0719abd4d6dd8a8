#include "cpu/kernels/simd/tiles.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// The loops over a tile must unroll for its sums to stay in registers.
template <int64_t kRows, int64_t kVectors>
void multiply_tile(const Rows& rows, std::span<const Run> runs, const float* panel, int64_t column,
                   int64_t width, bool accumulate) {
  Vector sums[kRows][kVectors] = {};
  const float* left[kRows];
#pragma GCC unroll 8
  for (int64_t row = 0; row < kRows; ++row) {
    left[row] = rows.left[row];
    __builtin_prefetch(rows.out[row] + column, 1);
    __builtin_prefetch(rows.out[row] + column + width - 1, 1);
  }
  const int64_t step = rows.step;
  for (const Run& run : runs) {
    const float* right = panel + (run.right * kPanelWidth);
    const float* const end = right + (run.length * kPanelWidth);
#pragma GCC unroll 2
    for (int64_t term = run.left; right != end; term += step, right += kPanelWidth) {
      Vector factors[kVectors];
#pragma GCC unroll 4
      for (int64_t i = 0; i < kVectors; ++i) factors[i] = load(right + (i * kLanes));
#pragma GCC unroll 8
      for (int64_t row = 0; row < kRows; ++row) {
        const Vector number = splat(left[row][term]);
#pragma GCC unroll 4
        for (int64_t i = 0; i < kVectors; ++i) sums[row][i] += number * factors[i];
      }
    }
  }
  const auto finish = [&](int64_t i, auto part) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int64_t row = 0; row < kRows; ++row)
      part.put(rows.out[row], accumulate ? sums[row][i] + part.get(rows.out[row]) : sums[row][i]);
  };
#pragma GCC unroll 4
  for (int64_t i = 0; i < kVectors - 1; ++i) finish(i, Whole{column + (i * kLanes)});
  constexpr int64_t kBeforeLast = (kVectors - 1) * kLanes;
  if (width == kVectors * kLanes) {
    finish(kVectors - 1, Whole{column + kBeforeLast});
  } else {
    finish(kVectors - 1, Tail{column + kBeforeLast, width - kBeforeLast});
  }
}

constexpr auto kTiles = []<size_t... I>(std::index_sequence<I...>) {
  return std::array{&multiply_tile<(I / kTileVectors) + 1, (I % kTileVectors) + 1>...};
}(std::make_index_sequence<kTileRows * kTileVectors>());

}  // namespace

// What lies beyond the last column is multiplied too, but never stored.
Panels::Panels(int64_t depth, int64_t columns) : depth_(depth), columns_(columns) {
  thread_local Scratch scratch;
  data_ = scratch.take(depth * round_up(columns, kPanelWidth));
}

void multiply(const Rows& rows, std::span<const Run> runs, const Panels& panels, bool accumulate) {
  for (int64_t column = 0; column < panels.columns(); column += kPanelWidth) {
    const int64_t width = std::min(kPanelWidth, panels.columns() - column);
    kTiles[((rows.count - 1) * kTileVectors) + parts(width, kLanes) - 1](
        rows, runs, panels.at(0, column), column, width, accumulate);
  }
}

// An odd number of lines keeps the tiles from sharing sets of the cache.
Strips::Strips(int64_t rows, int64_t depth)
    : rows_(rows),
      depth_(depth),
      tile_size_((parts((depth * kTileRows) + kMoved, kLine) | 1) * kLine) {
  thread_local Scratch scratch;
  data_ = scratch.take(tile_size_ * parts(rows, kTileRows));
}

void Strips::multiply(std::span<const Run> runs, const Panels& panels, float* out,
                      int64_t out_stride, bool accumulate) const {
  for (int64_t first = 0; first < rows_; first += kTileRows) {
    Rows rows{.count = std::min(kTileRows, rows_ - first), .step = kTileRows};
    for (int64_t i = 0; i < rows.count; ++i) {
      rows.left[i] = data_ + (first / kTileRows * tile_size_) + i;
      rows.out[i] = out + ((first + i) * out_stride);
    }
    LOCKSTEP_ISA::multiply(rows, runs, panels, accumulate);
  }
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
