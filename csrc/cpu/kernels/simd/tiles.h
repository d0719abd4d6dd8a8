// What matrix products and convolutions are made of. A block of the right operand is packed into
// panels that stay in the L2 cache, and a few rows of the left at a time are run across them.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "cpu/kernels/simd/lookahead.h"
#include "cpu/kernels/simd/vector.h"
#include "heap/scratch.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

// A tile's sums fill most of the vector registers.
inline constexpr int64_t kTileRows = 6;
inline constexpr int64_t kTileVectors = kLanes == 16 ? 4 : 2;
inline constexpr int64_t kPanelWidth = kTileVectors * kLanes;
// How many floats a line of the cache holds.
inline constexpr int64_t kLine = 16;

constexpr int64_t parts(int64_t total, int64_t part) { return (total + part - 1) / part; }
constexpr int64_t round_up(int64_t total, int64_t unit) { return parts(total, unit) * unit; }

// A stride for that many floats. An odd number of lines keeps rows from sharing sets of the cache.
constexpr int64_t odd_lines(int64_t count) { return (parts(count, kLine) | 1) * kLine; }

// The size of the fewest blocks of up to about `most` that divide `total` evenly.
constexpr int64_t even_block(int64_t total, int64_t most, int64_t unit = 1) {
  return round_up(parts(total, parts(total, most)), unit);
}

// A tile takes that many terms, in about 200 cycles, between two turns at fetching.
inline constexpr int64_t kTurn = 256 / kLanes;

// How many turns a product has.
constexpr int64_t turns_in(int64_t rows, int64_t depth, int64_t columns) {
  return parts(rows, kTileRows) * parts(depth, kTurn) * parts(columns, kPanelWidth);
}

// What this thread's products fetch in their turns. These may outlive their memory, which they
// never read.
struct Lookaheads {
  Lookahead left, right;
};
Lookaheads& fetched_meanwhile();

using Scratch = heap::Scratch<float>;

// Takes them as rows of squares, and swaps the off-diagonal blocks of size `kWidth`.
template <int64_t kWidth>
[[gnu::always_inline]] inline std::array<Vector, 2> swap_corners(Vector a, Vector b) {
  return {shuffle(a, b, [](int64_t i) { return (i & kWidth) == 0 ? i : kLanes + i - kWidth; }),
          shuffle(a, b, [](int64_t i) { return (i & kWidth) == 0 ? i + kWidth : kLanes + i; })};
}

// Swaps the off-diagonal blocks of size `kWidth`, and then those of each smaller size.
template <int64_t kWidth = kLanes / 2>
[[gnu::always_inline]] inline void transpose_square(std::array<Vector, kLanes>& rows) {
#pragma GCC unroll 16
  for (int64_t row = 0; row < kLanes; ++row) {
    if ((row & kWidth) != 0) continue;
    const auto [upper, lower] = swap_corners<kWidth>(rows[row], rows[row + kWidth]);
    rows[row] = upper;
    rows[row + kWidth] = lower;
  }
  if constexpr (kWidth > 1) transpose_square<kWidth / 2>(rows);
}

// Lane i gets the sum of vector i, by halves as `across` takes it.
template <int64_t kWidth = kLanes / 2>
[[gnu::always_inline]] inline Vector sum_each(std::array<Vector, kLanes>& vectors) {
#pragma GCC unroll 8
  for (int64_t row = 0; row < kWidth; ++row) {
    const auto [low, high] = swap_corners<kWidth>(vectors[row], vectors[row + kWidth]);
    vectors[row] = low + high;
  }
  if constexpr (kWidth > 1) return sum_each<kWidth / 2>(vectors);
  return vectors.front();
}

// Sets `to(column)[row]` to `from[row * stride + column]`.
template <class To>
void transpose(const float* from, int64_t stride, int64_t rows, int64_t columns, const To to) {
  using Four [[gnu::vector_size(4 * sizeof(float))]] = float;
  const auto four_at = [&](int64_t row, int64_t column) {
    Four four;
    std::memcpy(&four, from + (row * stride) + column, sizeof(four));
    return four;
  };
  const auto low = [](Four a, Four b) { return __builtin_shufflevector(a, b, 0, 4, 1, 5); };
  const auto high = [](Four a, Four b) { return __builtin_shufflevector(a, b, 2, 6, 3, 7); };
  const auto put = [](float* place, Four four) { std::memcpy(place, &four, sizeof(four)); };
  int64_t column = 0;
  for (; rows % kLanes == 0 && column + kLanes <= columns; column += kLanes) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      std::array<Vector, kLanes> square;
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) square[i] = load(from + ((row + i) * stride) + column);
      transpose_square(square);
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) store(to(column + i) + row, square[i]);
    }
  }
  for (; column + 4 <= columns; column += 4) {
    const std::array targets{to(column), to(column + 1), to(column + 2), to(column + 3)};
    int64_t row = 0;
    for (; row + 4 <= rows; row += 4) {
      const Four a = four_at(row, column);
      const Four b = four_at(row + 1, column);
      const Four c = four_at(row + 2, column);
      const Four d = four_at(row + 3, column);
      put(targets[0] + row, low(low(a, c), low(b, d)));
      put(targets[1] + row, high(low(a, c), low(b, d)));
      put(targets[2] + row, low(high(a, c), high(b, d)));
      put(targets[3] + row, high(high(a, c), high(b, d)));
    }
    for (; row < rows; ++row) {
      for (int64_t i = 0; i < 4; ++i) targets[i][row] = from[(row * stride) + column + i];
    }
  }
  for (; column < columns; ++column) {
    float* target = to(column);
    for (int64_t row = 0; row < rows; ++row) target[row] = from[(row * stride) + column];
  }
}

// What each float of a product's operands holds. See pairs.h.
enum class Packing : uint8_t { kFloats, kPairs };

// A block of the right operand.
class Panels {
 public:
  // This thread's next one takes over its memory.
  Panels(int64_t depth, int64_t columns, Packing packing = Packing::kFloats);
  // The room is for whole panels.
  Panels(float* room, int64_t depth, int64_t columns)
      : depth_(depth), columns_(columns), packing_(Packing::kFloats), data_(room) {}

  Packing packing() const { return packing_; }
  int64_t columns() const { return columns_; }
  // It looks once, so they must be complete.
  bool are_finite() const;
  // A row of the panel that starts at `column`.
  float* at(int64_t row, int64_t column) const {
    return data_ + (column * depth_) + (row * kPanelWidth);
  }

  void put_row(int64_t row, const float* from) const {
    int64_t column = 0;
    for (; column + kPanelWidth <= columns_; column += kPanelWidth) {
      for (int64_t lane = 0; lane < kPanelWidth; lane += kLanes)
        store(at(row, column) + lane, load(from + column + lane));
    }
    along(columns_ - column,
          [&](auto part) { store(at(row, column) + part.offset, part.get(from + column)); });
  }

  // All of them. Memory is faster with a few streams than with one.
  void put_rows(const float* from, int64_t stride) const;

  // For an operand whose columns are contiguous. Element i of a column goes to `row_of(i)`.
  template <class RowOf>
  void put_columns(const float* from, int64_t stride, int64_t length, const RowOf& row_of) const {
    // A long column is a stream of its own, and the processor follows only so many.
    const int64_t at_once = length < kLine ? kPanelWidth : std::min(kLine, kPanelWidth);
    for (int64_t column = 0; column < columns_; column += at_once) {
      float* const top = at(0, column - (column % kPanelWidth)) + (column % kPanelWidth);
      transpose(from + (column * stride), stride, std::min(at_once, columns_ - column), length,
                [top, row_of](int64_t i) { return top + (row_of(i) * kPanelWidth); });
    }
  }

 private:
  int64_t depth_;
  int64_t columns_;
  Packing packing_;
  float* data_;
  mutable std::optional<bool> are_finite_;
};

// `length` terms of a sum: those from `left` on in each row, times the panels' rows from `right`
// on.
struct Run {
  int64_t left;
  int64_t right;
  int64_t length;
};

// Joins `run` to the last one if it follows on. `step` is from one term of a left row to the next.
inline void append(std::vector<Run>& runs, const Run& run, int64_t step) {
  if (!runs.empty() && runs.back().left + (runs.back().length * step) == run.left &&
      runs.back().right + runs.back().length == run.right) {
    runs.back().length += run.length;
  } else {
    runs.push_back(run);
  }
}

struct Rows {
  std::array<const float*, kTileRows> left;
  std::array<float*, kTileRows> out;
  int64_t count;
  // From one term of a left row to the next.
  int64_t step = 1;
};

void multiply(const Rows& rows, std::span<const Run> runs, const Panels& panels, bool accumulate);

// A block of a left operand whose columns are contiguous, rearranged tile by tile. This thread's
// next one takes over its memory.
class Strips {
 public:
  Strips(int64_t rows, int64_t depth);

  // So many columns fill whole lines of a tile.
  static constexpr int64_t kGroup = 8;

  // In order of `first`, since each column spills into the next. They are `stride` apart.
  void put_columns(int64_t first, int64_t count, const float* from, int64_t stride) const {
    int64_t i = 0;
    for (; i + kGroup <= count; i += kGroup) put<kGroup>(first + i, from + (i * stride), stride);
    for (; i < count; ++i) put<1>(first + i, from + (i * stride), stride);
  }

  // A run's `left` counts kTileRows for each column.
  void multiply(std::span<const Run> runs, const Panels& panels, float* out, int64_t out_stride,
                bool accumulate) const;
  void multiply(const Panels& panels, float* out, int64_t out_stride, bool accumulate) const {
    multiply(std::array{Run{0, 0, depth_}}, panels, out, out_stride, accumulate);
  }

 private:
  static constexpr int64_t kMoved = 8;

  template <int64_t kCount>
  void put(int64_t column, const float* from, int64_t stride) const {
    float* to = data_ + (column * kTileRows);
    const int64_t rows = rows_;
    const int64_t tile_size = tile_size_;
    int64_t row = 0;
    for (; row + kMoved <= rows; row += kTileRows, to += tile_size) {
      for (int64_t i = 0; i + kLine <= kCount * kTileRows; i += kLine)
        __builtin_prefetch(to + (kCount * kTileRows) + kLine + i, 1);
#pragma GCC unroll 8
      for (int64_t i = 0; i < kCount; ++i)
        std::memcpy(to + (i * kTileRows), from + (i * stride) + row, kMoved * sizeof(float));
    }
    for (int64_t i = 0; i < kCount; ++i, from += stride) {
      float* last = to + (i * kTileRows);
      int64_t rest = row;
      if (rest + kTileRows <= rows) {
        std::memcpy(last, from + rest, kTileRows * sizeof(float));
        rest += kTileRows, last += tile_size;
      }
      for (int64_t j = 0; j < kTileRows - 1 && rest + j < rows; ++j) last[j] = from[rest + j];
    }
  }

  int64_t rows_;
  int64_t depth_;
  int64_t tile_size_;
  float* data_;
};

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
