// The innermost loop of products. Its loops must unroll for the sums to stay in registers.
#pragma once

#include "cpu/kernels/simd/matmul.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

template <int64_t kRows, int64_t kVectors, class Terms = Floats>
class TileSums {
 public:
  // `left(row)` is where a row's terms start, and `out(row)` where its sums go.
  template <class Left>
  [[gnu::always_inline]] void add(const Left& left, int64_t left_step, const float* right,
                                  int64_t right_step, int64_t length) {
    const float* rows[kRows];
#pragma GCC unroll 8
    for (int64_t row = 0; row < kRows; ++row) rows[row] = left(row);
#pragma GCC unroll 8 / kTileVectors
    for (int64_t term = 0; length > 0; --length, term += left_step, right += right_step) {
      Vector factors[kVectors];
#pragma GCC unroll 4
      for (int64_t i = 0; i < kVectors; ++i) factors[i] = load(right + (i * kLanes));
#pragma GCC unroll 8
      for (int64_t row = 0; row < kRows; ++row) {
        const Vector number = splat(rows[row][term]);
#pragma GCC unroll 4
        for (int64_t i = 0; i < kVectors; ++i)
          sums_[row][i] = Terms::add_product(sums_[row][i], number, factors[i]);
      }
    }
  }

  // The same, but every other term goes to `other`, so that twice as many sums are under way.
  template <class Left>
  [[gnu::always_inline]] void add_in_turn(TileSums& other, const Left& left, int64_t left_step,
                                          const float* right, int64_t right_step, int64_t length) {
    const auto add_term = [&](TileSums& to, int64_t term) __attribute__((always_inline)) {
      to.add([&](int64_t row) { return left(row) + (term * left_step); }, 0,
             right + (term * right_step), 0, 1);
    };
    for (int64_t term = 0; term + 2 <= length; term += 2) {
      add_term(*this, term);
      add_term(other, term + 1);
    }
    if (length % 2 != 0) add_term(*this, length - 1);
  }

  [[gnu::always_inline]] void operator+=(const TileSums& other) {
#pragma GCC unroll 32
    for (int64_t i = 0; i < kRows * kVectors; ++i)
      sums_[i / kVectors][i % kVectors] += other.at(i / kVectors, i % kVectors);
  }

  [[gnu::always_inline]] Vector at(int64_t row, int64_t vector) const { return sums_[row][vector]; }

  template <class Out>
  [[gnu::always_inline]] void put(const Out& out, int64_t width, bool accumulate) const {
    const auto finish = [&](int64_t i, auto part) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int64_t row = 0; row < kRows; ++row)
        part.put(out(row), accumulate ? sums_[row][i] + part.get(out(row)) : sums_[row][i]);
    };
#pragma GCC unroll 4
    for (int64_t i = 0; i < kVectors - 1; ++i) finish(i, Whole{i * kLanes});
    constexpr int64_t kBeforeLast = (kVectors - 1) * kLanes;
    if (width == kVectors * kLanes) {
      finish(kVectors - 1, Whole{kBeforeLast});
    } else {
      finish(kVectors - 1, Tail{kBeforeLast, width - kBeforeLast});
    }
  }

 private:
  Vector sums_[kRows][kVectors] = {};
};

// Cuts a tile's sums into turns. Before each it fetches a row of the tile's result, and a share of
// what the thread looks ahead to.
template <int64_t kVectors, class Out>
class Turns {
 public:
  // Rows for which the tile has no turn are fetched at once. So are those of one line, which are
  // too few to stall it, and would not repay the cuts.
  [[gnu::always_inline]] Turns(int64_t count, const Out& out, int64_t rows, Lookaheads& ahead)
      : out_(out), rows_(rows), ahead_(ahead) {
    while (fetched_ < rows_ - (kVectors * kLanes > kLine ? count : 0)) fetch_row();
  }

  // Returns how many of those terms the turn takes.
  [[gnu::always_inline]] int64_t begin(int64_t terms) {
    if (fetched_ < rows_) {
      fetch_row();
    } else if (ahead_.left.is_done() && ahead_.right.is_done()) {
      return terms;
    }
    // A product of few rows would else do little but wait for these.
    constexpr int64_t kMostLines = 16;
    ahead_.left.fetch(kMostLines);
    ahead_.right.fetch(kMostLines);
    return std::min(kTurn, terms);
  }

 private:
  [[gnu::always_inline]] void fetch_row() {
    const float* const row = out_(fetched_++);
#pragma GCC unroll 4
    for (int64_t i = 0; i < kVectors * kLanes; i += kLine) __builtin_prefetch(row + i, 1);
  }

  const Out& out_;
  int64_t rows_;
  Lookaheads& ahead_;
  int64_t fetched_ = 0;
};

// Finds `Kernel<rows, vectors, More...>::run` for a tile of that many rows and columns.
template <template <int64_t, int64_t, class...> class Kernel, class... More>
auto kernel_for(int64_t rows, int64_t columns) {
  static constexpr auto kAll = []<size_t... I>(std::index_sequence<I...>) {
    return std::array{&Kernel<(I / kTileVectors) + 1, (I % kTileVectors) + 1, More...>::run...};
  }(std::make_index_sequence<kTileRows * kTileVectors>());
  return kAll[((rows - 1) * kTileVectors) + parts(columns, kLanes) - 1];
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
