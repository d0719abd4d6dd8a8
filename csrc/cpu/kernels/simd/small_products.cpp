// Products whose operands are in the cache already.

#include "cpu/kernels/simd/pairs.h"
#include "cpu/kernels/simd/tile.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// The rows are a multiple of kRows, and the columns fill no more than a panel.
template <int64_t kRows, int64_t kVectors, class Terms>
struct DownTheRows {
  static void run(Matrix left, Matrix right, Sizes sizes, float* out, int64_t out_stride,
                  bool accumulate) {
    Lookaheads& ahead = fetched_meanwhile();
    for (int64_t first = 0; first < sizes.rows; first += kRows, out += kRows * out_stride) {
      const auto row_of_out = [&](int64_t row) { return out + (row * out_stride); };
      TileSums<kRows, kVectors, Terms> sums;
      Turns<kVectors, decltype(row_of_out)> turns(0, row_of_out, accumulate ? kRows : 0, ahead);
      for (int64_t done = 0, length = 0; done < sizes.depth; done += length) {
        length = turns.begin(sizes.depth - done);
        sums.add([&](int64_t row) { return left.at(first + row, done); }, left.column_stride,
                 right.at(done, 0), right.row_stride, length);
      }
      sums.put(row_of_out, sizes.columns, accumulate);
    }
  }
};

}  // namespace

template <class Terms>
void multiply_in_cache(Matrix left, Matrix right, Sizes sizes, float* out, int64_t out_stride,
                       bool accumulate) {
  if (Terms::kNumbers == 1 && sizes.columns <= kLanes / 4) {
    multiply_thin(right.transposed(), left.transposed(), {sizes.columns, sizes.depth, sizes.rows},
                  out, 1, out_stride, accumulate);
    return;
  }
  const int64_t rest = sizes.rows % kTileRows;
  const int64_t whole = sizes.rows - rest;
  for (int64_t column = 0; column < sizes.columns; column += kPanelWidth) {
    const int64_t width = std::min(kPanelWidth, sizes.columns - column);
    const auto down = [&](int64_t tile_rows, int64_t first, int64_t rows) {
      kernel_for<DownTheRows, Terms>(tile_rows, width)(
          left.from(first, 0), right.from(0, column),
          {rows, parts(sizes.depth, Terms::kNumbers), width}, out + (first * out_stride) + column,
          out_stride, accumulate);
    };
    down(kTileRows, 0, whole);
    if (rest > 0) down(rest, whole, rest);
  }
}

template void multiply_in_cache<Floats>(Matrix, Matrix, Sizes, float*, int64_t, bool);
#if LOCKSTEP_LANES == 16
template void multiply_in_cache<Pairs>(Matrix, Matrix, Sizes, float*, int64_t, bool);
#endif

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
