#include "cpu/kernels/simd/pairs.h"
#include "cpu/kernels/simd/tile.h"
#include "cpu/kernels/simd/zeros.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

template <int64_t kRows, int64_t kVectors, class Terms>
struct FromPanel {
  static void run(const Rows& rows, std::span<const Run> runs, const float* panel, int64_t column,
                  int64_t width, bool accumulate, int64_t turn_count, Lookaheads& ahead) {
    const auto out = [&](int64_t row) { return rows.out[row] + column; };
    TileSums<kRows, kVectors, Terms> sums;
    // A product of pairs takes six cycles, which so few sums would not fill.
    constexpr bool kIsSplit = Terms::kNumbers == 2 && kVectors <= 2;
    [[maybe_unused]] TileSums<kRows, kVectors, Terms> of_odd_terms;
    Turns<kVectors, decltype(out)> turns(turn_count, out, kRows, ahead);
    for (const Run& run : runs) {
      for (int64_t done = 0, length = 0; done < run.length; done += length) {
        length = turns.begin(run.length - done);
        const auto left = [&](int64_t row) {
          return rows.left[row] + run.left + (done * rows.step);
        };
        const float* const right = panel + ((run.right + done) * kPanelWidth);
        if constexpr (kIsSplit) {
          sums.add_in_turn(of_odd_terms, left, rows.step, right, kPanelWidth, length);
        } else {
          sums.add(left, rows.step, right, kPanelWidth, length);
        }
      }
    }
    if constexpr (kIsSplit) sums += of_odd_terms;
    sums.put(out, width, accumulate);
  }
};

auto kernel_from([[maybe_unused]] const Panels& panels, int64_t rows, int64_t columns) {
#if LOCKSTEP_LANES == 16
  if (panels.packing() == Packing::kPairs) return kernel_for<FromPanel, Pairs>(rows, columns);
#endif
  return kernel_for<FromPanel, Floats>(rows, columns);
}

}  // namespace

// What lies beyond the last column is multiplied too, but never stored.
Panels::Panels(int64_t depth, int64_t columns, Packing packing)
    : depth_(depth), columns_(columns), packing_(packing) {
  thread_local Scratch scratch;
  data_ = scratch.take(depth * round_up(columns, kPanelWidth));
}

void Panels::put_rows(const float* from, int64_t stride) const {
  constexpr int64_t kStreams = 4;
  const int64_t apart = parts(depth_, kStreams);
  for (int64_t first = 0; first < apart; ++first) {
    for (int64_t column = 0; column < columns_; column += kPanelWidth) {
      const Panels one(at(0, column), depth_, std::min(kPanelWidth, columns_ - column));
      for (int64_t row = first; row < depth_; row += apart)
        one.put_row(row, from + (row * stride) + column);
    }
  }
}

bool Panels::are_finite() const {
  if (!are_finite_)
    are_finite_ = LOCKSTEP_ISA::are_finite<float>(data_, depth_ * round_up(columns_, kPanelWidth));
  return *are_finite_;
}

Lookaheads& fetched_meanwhile() {
  constinit thread_local Lookaheads ahead;
  return ahead;
}

void multiply(const Rows& rows, std::span<const Run> runs, const Panels& panels, bool accumulate) {
  Lookaheads& ahead = fetched_meanwhile();
  int64_t turns = 0;
  for (const Run& run : runs) turns += parts(run.length, kTurn);
  auto kernel = kernel_from(panels, rows.count, kPanelWidth);
  for (int64_t column = 0; column < panels.columns(); column += kPanelWidth) {
    const int64_t width = std::min(kPanelWidth, panels.columns() - column);
    if (width < kPanelWidth) kernel = kernel_from(panels, rows.count, width);
    kernel(rows, runs, panels.at(0, column), column, width, accumulate, turns, ahead);
  }
}

Strips::Strips(int64_t rows, int64_t depth)
    : rows_(rows), depth_(depth), tile_size_(odd_lines((depth * kTileRows) + kMoved)) {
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
