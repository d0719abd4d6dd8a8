#include "cpu/kernels/simd/matmul.h"

#include <unistd.h>

#include "cpu/kernels/simd/batch.h"
#include "cpu/kernels/simd/tiny_products.h"
#include "cpu/kernels/simd/zeros.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

constexpr int64_t kStripRows = 16 * kTileRows;

// A block's depth and width. It takes up to half of the L2 cache, or most of a small one. Its width
// only spares passes over the left operand, so with few rows it leaves that room to the block that
// is being packed.
std::pair<int64_t, int64_t> block_of(Sizes sizes) {
  static const int64_t bytes = std::clamp(sysconf(_SC_LEVEL2_CACHE_SIZE), 3L << 18, 1L << 21);
  constexpr int64_t kNarrowest = 128;
  const int64_t depth = terms_summed_at_once(sizes.depth);
  const int64_t most =
      std::min(bytes / 2 / (depth * int64_t{sizeof(float)}), std::max(kNarrowest, 3 * sizes.rows));
  return {depth, even_block(sizes.columns, most, kPanelWidth)};
}

void pack(Matrix block, int64_t depth, const Panels& panels) {
  if (block.column_stride == 1) {
    panels.put_rows(block.data, block.row_stride);
  } else {
    panels.put_columns(block.data, block.column_stride, depth, [](int64_t k) { return k; });
  }
}

// The sums are then taken in the same order as with it.
bool needs_no_packing(Matrix left, Matrix right, Sizes sizes) {
  constexpr int64_t kSmall = 1 << 14;
  // It would write a large result a few lines of each row at a time.
  if (sizes.columns > kPanelWidth && sizes.rows * sizes.columns > 2 * kSmall) return false;
  const int64_t of_left =
      left.column_stride == 1 ? sizes.rows * sizes.depth : sizes.depth * left.column_stride;
  return right.column_stride == 1 && sizes.columns % kLanes == 0 &&
         sizes.depth == terms_summed_at_once(sizes.depth) &&
         std::max(of_left, sizes.depth * right.row_stride) <= kSmall;
}

void multiply_by_strips(Matrix left, const Panels& panels, Sizes sizes, Target out,
                        bool accumulate) {
  std::vector<Run> runs;
  for (int64_t first = 0; first < sizes.rows; first += kStripRows) {
    const int64_t count = std::min(kStripRows, sizes.rows - first);
    const Strips strips(count, sizes.depth);
    runs.clear();
    for (int64_t k = 0; k < sizes.depth; k += Strips::kGroup) {
      const int64_t end = std::min(k + Strips::kGroup, sizes.depth);
      bool is_wanted = false;
      for (int64_t i = k; i < end; ++i) {
        if (count >= kLanes && are_zeros(left.at(first, i), count) && panels.are_finite()) continue;
        append(runs, {i * kTileRows, i, 1}, kTileRows);
        is_wanted = true;
      }
      if (is_wanted) strips.put_columns(k, end - k, left.at(first, k), left.column_stride);
    }
    strips.multiply(runs, panels, out.at(first), out.stride, accumulate);
  }
}

// Rows that are whole pages apart share their sets of the L1 cache, and a panel then drives them
// out. The widest panels do so wherever the rows lie.
bool repays_a_copy(Matrix left, const Panels& panels) {
  constexpr int64_t kPage = 4096 / sizeof(float);
  return kLanes < 16 && left.row_stride % kPage == 0 && panels.columns() >= 8 * kPanelWidth;
}

void bring_together(Rows& rows, int64_t depth) {
  thread_local Scratch scratch;
  float* to = scratch.take(kTileRows * odd_lines(depth));
  for (const float*& row : std::span(rows.left).first(rows.count)) {
    along(depth, [to, row](auto part) { store(to + part.offset, part.get(row)); });
    row = std::exchange(to, to + odd_lines(depth));
  }
}

void multiply_block(Matrix left, const Panels& panels, Sizes sizes, Target out, bool accumulate) {
  const bool has_rows = left.column_stride == 1;
  // With fewer columns, making the strips would take longer than the product.
  if (!has_rows && panels.columns() > kLine) {
    multiply_by_strips(left, panels, sizes, out, accumulate);
    return;
  }
  // Less than a panel has too little work to hide this behind. Narrow vectors are slow enough for
  // the processor to fetch one stream by itself.
  const bool fetches = has_rows && panels.columns() >= kPanelWidth &&
                       (kLanes == 16 || left.row_stride > sizes.depth);
  const bool copies = has_rows && repays_a_copy(left, panels);
  const Run all{0, 0, sizes.depth};
  const int64_t turns = turns_in(kTileRows, sizes.depth, panels.columns());
  for (int64_t first = 0; first < sizes.rows; first += kTileRows) {
    Rows rows{.count = std::min(kTileRows, sizes.rows - first), .step = left.column_stride};
    bool is_zero = has_rows;
    for (int64_t i = 0; i < rows.count; ++i) {
      rows.left[i] = left.at(first + i, 0);
      rows.out[i] = out.at(first + i);
      is_zero = is_zero && are_zeros(rows.left[i], sizes.depth);
    }
    if (copies && !is_zero) bring_together(rows, sizes.depth);
    if (fetches) {
      const int64_t next = first + rows.count;
      fetched_meanwhile().left = left.from(next, 0)
                                     .lookahead(std::min(kTileRows, sizes.rows - next), sizes.depth)
                                     .spread_over(turns);
    }
    multiply(rows, {&all, is_zero && panels.are_finite() ? 0U : 1U}, panels, accumulate);
  }
}

// The side that is not the thin one is shared out among the threads.
void multiply_batch_of_thin(const FloatCall& call, const Batch& batch, bool left_is_thin) {
  const Sizes sizes = batch.sizes();
  const auto [count, length] =
      left_is_thin ? std::pair(sizes.rows, sizes.columns) : std::pair(sizes.columns, sizes.rows);
  const int64_t wanted = call.task_count(batch.count() * length * sizes.depth);
  const int64_t share = round_up(parts(length, parts(wanted, batch.count())), kLanes);
  const int64_t shares = parts(length, share);
  call.for_each(batch.count() * shares, wanted > 1, [&](int64_t task) {
    const int64_t first = task % shares * share;
    const Batch::Part part{task / shares,
                           left_is_thin ? 0 : first,
                           left_is_thin ? first : 0,
                           {count, sizes.depth, std::min(share, length - first)}};
    const Matrix left = batch.left<float>(part);
    auto* const out = batch.out<float>(part);
    if (call.operands[1].dtype == graph::DType::kBF16) {
      multiply_thin(left, batch.right<BFloat16>(part), part.sizes, out, sizes.columns, 1);
    } else if (call.operands[1].dtype == graph::DType::kF16) {
      multiply_thin(left, batch.right<Half>(part), part.sizes, out, sizes.columns, 1);
    } else if (left_is_thin) {
      multiply_thin(left, batch.right<float>(part), part.sizes, out, sizes.columns, 1);
    } else {
      multiply_thin(batch.right<float>(part).transposed(), left.transposed(), part.sizes, out, 1,
                    sizes.columns);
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
  const auto [most_depth, width] = block_of(sizes);
  for (int64_t column = 0; column < sizes.columns; column += width) {
    for (int64_t first = 0; first < sizes.depth; first += most_depth) {
      const int64_t depth = std::min(most_depth, sizes.depth - first);
      const Panels panels(depth, std::min(width, sizes.columns - column));
      pack(right.from(first, column), depth, panels);
      const bool is_last = first + depth == sizes.depth;
      const int64_t next_first = is_last ? 0 : first + depth;
      const int64_t next_column = is_last ? column + width : column;
      fetched_meanwhile().right = right.from(next_first, next_column)
                                      .lookahead(std::min(most_depth, sizes.depth - next_first),
                                                 std::min(width, sizes.columns - next_column))
                                      .spread_over(turns_in(sizes.rows, depth, panels.columns()));
      multiply_block(left.from(0, first), panels, {sizes.rows, depth}, {out + column, out_stride},
                     accumulate || first > 0);
    }
  }
}

RepeatedFactor::RepeatedFactor(Matrix right, Sizes sizes, int64_t uses)
    : right_(right), sizes_(sizes) {
  // A packed copy is written to memory and read back, where `multiply` packs into the cache.
  constexpr int64_t kUsesThatRepay = 8;
  if (uses < kUsesThatRepay) return;
  float* room = memory_.take(sizes.depth * round_up(sizes.columns, kPanelWidth));
  const auto [most_depth, width] = block_of(sizes);
  for (int64_t column = 0; column < sizes.columns; column += width) {
    for (int64_t first = 0; first < sizes.depth; first += most_depth) {
      const int64_t depth = std::min(most_depth, sizes.depth - first);
      const Panels panels(room, depth, std::min(width, sizes.columns - column));
      room += depth * round_up(panels.columns(), kPanelWidth);
      pack(right.from(first, column), depth, panels);
      // So that no two threads look.
      panels.are_finite();
      blocks_.push_back({panels, first, depth, column});
    }
  }
}

void RepeatedFactor::add_product(const float* left, int64_t rows, float* out) const {
  const Matrix matrix{left, sizes_.depth};
  if (blocks_.empty())
    multiply(matrix, right_, {rows, sizes_.depth, sizes_.columns}, out, sizes_.columns, true);
  for (const auto& [panels, first, depth, column] : blocks_)
    multiply_block(matrix.from(0, first), panels, {rows, depth}, {out + column, sizes_.columns},
                   true);
}

void thin_matmul(const FloatCall& call) { multiply_batch_of_thin(call, Batch(call), true); }

void add_matmul(const FloatCall& call) {
  const FloatCall product{{call.operands.subspan(1), call.results, call.parameters, call.caller}};
  const Batch batch(product);
  batch.for_each_part(kTileRows, kPanelWidth, [&](const Batch::Part& part) {
    multiply(batch.left<float>(part), batch.right<float>(part), part.sizes, batch.out<float>(part),
             batch.sizes().columns, true);
  });
}

void matmul(const FloatCall& call) {
  const Batch batch(call);
  const Sizes sizes = batch.sizes();
  if (std::min(sizes.rows, sizes.columns) <= kThin && sizes.depth >= 4 * kLanes) {
    multiply_batch_of_thin(call, batch, sizes.rows <= sizes.columns);
    return;
  }
  if (are_tiny(batch)) {
    multiply_batch_of_tiny(call, batch);
    return;
  }
  batch.for_each_part(kTileRows, kPanelWidth, [&](const Batch::Part& part) {
    const Matrix left = batch.left<float>(part);
    const Matrix right = batch.right<float>(part);
    // One column would fill one lane. As a row it has the same sums, and the same layout.
    if (sizes.columns == 1 && left.column_stride != 1) {
      multiply(right.transposed(), left.transposed(), {1, sizes.depth, part.sizes.rows},
               batch.out<float>(part), part.sizes.rows);
    } else {
      multiply(left, right, part.sizes, batch.out<float>(part), sizes.columns);
    }
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
