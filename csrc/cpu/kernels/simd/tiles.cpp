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
  alignas(Vector) float spare[kRows][kVectors * kLanes];
  const bool is_whole = width == kVectors * kLanes;
#pragma GCC unroll 8
  for (int64_t row = 0; row < kRows; ++row) {
    float* out = is_whole ? rows.out[row] + column : spare[row];
#pragma GCC unroll 4
    for (int64_t i = 0; i < kVectors; ++i, out += kLanes)
      store(out, accumulate && is_whole ? sums[row][i] + load(out) : sums[row][i]);
  }
  for (int64_t row = 0; !is_whole && row < kRows; ++row) {
    float* out = rows.out[row] + column;
    for (int64_t i = 0; i < width; ++i)
      out[i] = accumulate ? out[i] + spare[row][i] : spare[row][i];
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

Strips::Strips(int64_t rows, int64_t depth) : rows_(rows), depth_(depth) {
  thread_local Scratch scratch;
  data_ = scratch.take(depth * round_up(rows, kTileRows));
}

void Strips::multiply(const Panels& panels, float* out, int64_t out_stride, bool accumulate) const {
  const Run all{0, 0, depth_};
  for (int64_t first = 0; first < rows_; first += kTileRows) {
    Rows rows{.count = std::min(kTileRows, rows_ - first), .step = kTileRows};
    for (int64_t i = 0; i < rows.count; ++i) {
      rows.left[i] = data_ + (first * depth_) + i;
      rows.out[i] = out + ((first + i) * out_stride);
    }
    LOCKSTEP_ISA::multiply(rows, {&all, 1}, panels, accumulate);
  }
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
