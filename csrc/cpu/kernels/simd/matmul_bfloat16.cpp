// Products in bfloat16. At twice the rate of float32, waiting for a block to be packed would take a
// tenth of the time. So the left runs past one narrow panel of the right, which stays in the L1
// cache, and meanwhile the next one's numbers are fetched.

#include "cpu/kernels/simd/batch.h"
#include "cpu/kernels/simd/pairs.h"
#include "cpu/kernels/simd/tile.h"
#include "cpu/kernels/simd/zeros.h"

#if LOCKSTEP_LANES == 16

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

using Narrow = MatrixOf<BFloat16>;

// Of a tile. A panel is as wide.
constexpr int64_t kRows = 8;
constexpr int64_t kColumns = kNarrowLanes;
// Of a block. The depth decides the order of the sums.
constexpr int64_t kMostDepth = 512;
constexpr int64_t kMostColumns = 2048;
constexpr int64_t kMostOfLeft = 1 << 18;

// As [pair, column].
template <class Element>
void pack_panel(MatrixOf<Element> right, int64_t depth, int64_t columns, Target panel) {
  if (right.column_stride == 1) {
    Pairs::down_columns(right, depth, columns, panel);
    return;
  }
  for (int64_t column = 0; column < columns; column += kLanes) {
    for (int64_t k = 0; k < depth; k += kNarrowLanes) {
      std::array<Vector, kLanes> square;
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i)
        square[i] = load_narrow(right.at(k, std::min(column + i, columns - 1)), depth - k);
      transpose_square(square);
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) store(panel.at((k / 2) + i) + column, square[i]);
    }
  }
}

// A block of the left operand, whose terms are pairs. This thread's next one takes over its memory.
class Left {
 public:
  Left(Narrow left, int64_t rows, int64_t depth) {
    // The tiles get an odd number of lines too.
    const int64_t stride = odd_lines(parts(depth, 2));
    const auto room = [&] {
      thread_local Scratch scratch;
      return scratch.take(round_up(rows, kColumns) / kRows * ((kRows * stride) + kLine));
    };
    if (left.column_stride != 1) {
      take_columns(left.transposed(), rows, depth, {room(), (kRows * stride) + kLine});
      return;
    }
    const bool are_whole_pairs = depth % 2 == 0 && left.row_stride % 2 == 0 &&
                                 reinterpret_cast<uintptr_t>(left.data) % sizeof(float) == 0;
    first_tile_ = are_whole_pairs
                      ? Matrix{reinterpret_cast<const float*>(left.data), left.row_stride / 2}
                      : Pairs::along_rows(left, rows, depth, {room(), stride});
    tile_step_ = kRows * first_tile_.row_stride;
    runs_.push_back({0, 0, parts(depth, 2)});
    for (int64_t first = 0; first < rows; first += kRows) {
      bool is_zero = true;
      for (int64_t row = first; is_zero && row < std::min(first + kRows, rows); ++row)
        is_zero = are_zeros(left.at(row, 0), depth);
      if (!is_zero) continue;
      is_zero_.resize(parts(rows, kRows));
      is_zero_[first / kRows] = true;
    }
    has_zeros_ = !is_zero_.empty();
  }

  Matrix tile(int64_t index) const {
    return {first_tile_.data + (index * tile_step_), first_tile_.row_stride,
            first_tile_.column_stride};
  }
  bool has_zeros() const { return has_zeros_; }
  // A tile's other terms are zeros.
  std::span<const Run> runs_of(int64_t index) const {
    return !is_zero_.empty() && is_zero_[index] ? std::span<const Run>() : runs_;
  }

 private:
  // Each of `tiles` is [pair, row], so two pairs fill a line.
  void take_columns(Narrow columns, int64_t rows, int64_t depth, Target tiles) {
    first_tile_ = {tiles.data, 1, kRows};
    tile_step_ = tiles.stride;
    for (int64_t k = 0; k < depth; k += 4) {
      const int64_t count = std::min<int64_t>(4, depth - k);
      bool is_zero = true;
      for (int64_t i = 0; is_zero && i < count; ++i)
        is_zero = are_zeros(columns.at(k + i, 0), rows);
      has_zeros_ |= is_zero;
      if (!is_zero) append(runs_, {k / 2 * kRows, k / 2, parts(count, 2)}, kRows);
      float* to = tiles.data + (k / 2 * kRows);
      for (int64_t row = 0; row < rows; row += kColumns) {
        for (int64_t i = 0; i < 4; ++i) __builtin_prefetch(columns.at(k + 8 + i, row));
        const auto first = paired_rows(columns.from(0, row), k, depth, rows - row);
        const auto second =
            count > 2 ? paired_rows(columns.from(0, row), k + 2, depth, rows - row) : first;
        for (int half = 0; half < 2; ++half, to += 2 * tiles.stride) {
          store(to, shuffle(first[half], second[half],
                            [](int64_t i) { return i < kRows ? i : i + kRows; }));
          store(to + tiles.stride, shuffle(first[half], second[half], [](int64_t i) {
                  return i + (i < kRows ? kRows : kLanes);
                }));
        }
      }
    }
  }

  Matrix first_tile_{};
  int64_t tile_step_ = 0;
  std::vector<Run> runs_;
  // For each tile, unless none is.
  std::vector<bool> is_zero_;
  bool has_zeros_ = false;
};

// Where the sums of a panel's tiles start from and go.
struct Sums {
  // A bias has a stride of 0.
  Matrix earlier;
  // Null for the last block of the depth, which rounds them into `out`.
  float* partial;
  BFloat16* out;
  int64_t out_stride;
};

// A function of its own, so that the addresses of its rows stay in registers.
[[gnu::noinline]] void multiply_tile(Matrix left, std::span<const Run> runs, const float* panel,
                                     int64_t first, int64_t rows, int64_t columns,
                                     const Sums& sums) {
  const auto out = [&](int64_t row) { return sums.out + ((first + row) * sums.out_stride); };
  for (int64_t row = 0; sums.partial == nullptr && row < rows; ++row)
    __builtin_prefetch(out(row), 1);
  for (int64_t i = 0; i < rows * sums.earlier.row_stride; i += kLine)
    __builtin_prefetch(sums.earlier.at(first, i));
  TileSums<kRows, 2, Pairs> tile;
  for (const Run& run : runs) {
    tile.add([&](int64_t row) { return left.at(std::min(row, rows - 1), 0) + run.left; },
             left.column_stride, panel + (run.right * kColumns), kColumns, run.length);
  }
#pragma GCC unroll 8
  for (int64_t row = 0; row < kRows; ++row) {
    if (row >= rows) break;
    const Vector low = tile.at(row, 0) + load(sums.earlier.at(first + row, 0));
    const Vector high = tile.at(row, 1) + load(sums.earlier.at(first + row, kLanes));
    if (sums.partial == nullptr) {
      store_narrow(out(row), columns, rounded(low, high));
    } else {
      store(sums.partial + ((first + row) * kColumns), low);
      store(sums.partial + ((first + row) * kColumns) + kLanes, high);
    }
  }
}

void multiply_by_panel(const Left& left, const float* panel, Sizes sizes, const Sums& sums,
                       Lookahead next) {
  const Run all{0, 0, parts(sizes.depth, 2)};
  const bool skips = left.has_zeros() && are_finite<BFloat16>(panel, 2 * all.length * kColumns);
  const int64_t tiles = parts(sizes.rows, kRows);
  next = next.spread_over(tiles);
  for (int64_t index = 0; index < tiles; ++index) {
    next.fetch();
    multiply_tile(left.tile(index), skips ? left.runs_of(index) : std::span(&all, 1), panel,
                  index * kRows, std::min(kRows, sizes.rows - (index * kRows)), sizes.columns,
                  sums);
  }
}

// All of the depth, for as many rows and columns as a block has. `bias` may be null.
template <class Element>
void multiply_block(Narrow left, MatrixOf<Element> right, const float* bias, Sizes sizes,
                    int64_t most_depth, BFloat16* out, int64_t out_stride) {
  thread_local Scratch scratch;
  const int64_t panel_size = most_depth / 2 * kColumns;
  float* const panel = scratch.take(
      panel_size + (most_depth < sizes.depth ? sizes.rows * round_up(sizes.columns, kColumns) : 0));
  const auto panel_at = [&](int64_t k, int64_t column) {
    return right.from(k, column).lookahead(std::min(most_depth, sizes.depth - k),
                                           std::min(kColumns, sizes.columns - column));
  };
  for (int64_t k = 0; k < sizes.depth; k += most_depth) {
    const int64_t depth = std::min(most_depth, sizes.depth - k);
    const Left pairs(left.from(0, k), sizes.rows, depth);
    for (int64_t column = 0; column < sizes.columns; column += kColumns) {
      const int64_t width = std::min(kColumns, sizes.columns - column);
      std::array<float, kColumns> offsets{};
      if (bias != nullptr) std::copy_n(bias + column, width, offsets.begin());
      float* const partial = panel + panel_size + (column * sizes.rows);
      const Sums sums{k == 0 ? Matrix{offsets.data(), 0} : Matrix{partial, kColumns},
                      k + depth < sizes.depth ? partial : nullptr, out + column, out_stride};
      pack_panel(right.from(k, column), depth, width, {panel, kColumns});
      multiply_by_panel(
          pairs, panel, {sizes.rows, depth, width}, sums,
          column + width < sizes.columns ? panel_at(k, column + width) : panel_at(k + depth, 0));
    }
  }
}

template <class Element>
void multiply_and_round(Narrow left, MatrixOf<Element> right, const float* bias, Sizes sizes,
                        BFloat16* out, int64_t out_stride) {
  const int64_t depth = even_block(sizes.depth, kMostDepth, kNarrowLanes);
  const int64_t height = even_block(sizes.rows, kMostOfLeft / depth, kColumns);
  const int64_t width =
      depth < sizes.depth ? even_block(sizes.columns, kMostColumns, kColumns) : sizes.columns;
  for (int64_t row = 0; row < sizes.rows; row += height) {
    for (int64_t column = 0; column < sizes.columns; column += width) {
      multiply_block(left.from(row, 0), right.from(0, column),
                     bias != nullptr ? bias + column : nullptr,
                     {std::min(height, sizes.rows - row), sizes.depth,
                      std::min(width, sizes.columns - column)},
                     depth, out + (row * out_stride) + column, out_stride);
    }
  }
}

}  // namespace

void matmul_bfloat16(const FloatCall& call) {
  const Batch batch(call);
  batch.for_each_part(kRows, kColumns, [&](const Batch::Part& part) {
    const auto by = [&](auto right) {
      multiply_and_round(batch.left<BFloat16>(part), right,
                         call.operands.size() > 2 ? call.in(2) + part.column : nullptr, part.sizes,
                         batch.out<BFloat16>(part), batch.sizes().columns);
    };
    call.operands[1].dtype == graph::DType::kF32 ? by(batch.right<float>(part))
                                                 : by(batch.right<BFloat16>(part));
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA

#endif
