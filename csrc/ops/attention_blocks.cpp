// Attention in plain StableHLO, as a loop over blocks of the query's rows.

#include <cmath>

#include "graph/loop.h"
#include "graph/splitmix.h"
#include "ops/attention.h"
#include "ops/precision.h"
#include "tensor/values.h"

namespace lockstep::ops {
namespace {

using graph::DType;
using graph::Ints;
using graph::Value;
using graph::Values;

constexpr int64_t kBatchRank = 2;
constexpr int64_t kRows = 2;
constexpr int64_t kColumns = 3;
constexpr std::array<int64_t, 1> kAlongRow{kColumns};

int64_t divided_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }

class Blocks {
 public:
  Blocks(const Heads& heads, bool is_whole)
      : heads_(heads),
        rows_(heads.q.dim(kRows)),
        count_(is_whole ? 1 : divided_up(rows_, kMostRows)),
        height_(count_ == 1 ? rows_ : kTile * divided_up(rows_, kTile * count_)),
        scale_(tensor::scalar(heads.scale, math_type(heads.q.dtype()))) {}

  Values forward() const {
    Ints dims = heads_.q.dims();
    dims[kRows] = count_ * height_;
    dims[kColumns] = heads_.v.dim(kColumns);
    const Values blank{graph::zeros({heads_.q.dtype(), dims}),
                       graph::zeros({scale_.dtype(), graph::IntSpan(dims).first(kColumns)})};
    const Values results = for_each(blank, [&](const Value& index, const Values& done) {
      const Value scores = scores_of(index);
      Value top = reduce(graph::Combiner::kMax, scores, kAlongRow);
      // A row that is masked throughout attends to nothing.
      const Value is_empty = top == lowest(top.dtype());
      top = select(is_empty, 0, top);
      const Value weights = exp(scores - unreduce(top, scores, kAlongRow));
      const Value total = select(is_empty, 1, sum(weights, kAlongRow));
      const Value mixed = by_keys(dropped(weights, index), heads_.v, kRows);
      const Value output = convert(mixed / unreduce(total, mixed, kAlongRow), heads_.q.dtype());
      return Values{with_block(done[0], kRows, index, output),
                    with_block(done[1], kRows, index, top + log(total))};
    });
    return {unpadded(results[0]), unpadded(results[1])};
  }

  Values backward(const AttentionGradient& given) const {
    const DType wide = scale_.dtype();
    const Value expected = sum(to_math(given.grad) * to_math(given.output), kAlongRow);
    Values blank{zeros(padded(heads_.q).shape()), zeros(heads_.k.shape().with(wide)),
                 zeros(heads_.v.shape().with(wide))};
    if (given.is_for_mask) blank.push_back(zeros(padded(heads_.mask).shape().with(wide)));
    Values results = for_each(blank, [&](const Value& index, const Values& done) {
      const Value grad = rows_of(given.grad, index);
      const Value weights = weights_of(index, given);
      const Value slopes = weights * (dropped(by_keys(grad, heads_.v, kColumns), index) -
                                      unreduce(rows_of(expected, index), weights, kAlongRow));
      const Value of_query = by_keys(slopes, heads_.k, kRows) * scale_;
      Values next{with_block(done[0], kRows, index, convert(of_query, heads_.q.dtype())),
                  done[1] + over_rows(slopes, rows_of(heads_.q, index)),
                  done[2] + over_rows(dropped(weights, index), grad)};
      if (given.is_for_mask) next.push_back(with_mask_gradient(done[3], index, slopes));
      return next;
    });
    results[0] = unpadded(results[0]);
    results[1] = results[1] * scale_;
    if (given.is_for_mask) results[3] = narrow(results[3], kRows, 0, heads_.mask.dim(kRows));
    return results;
  }

  // The same draws as `dropout` of all weights at once would make.
  Value dropped(const Value& x, const Value& index) const {
    if (heads_.dropout == 0) return x;
    const graph::Shape grid = x.shape().with(DType::kU64);
    const auto number = [](int64_t size) { return integer_constant(DType::kU64, size); };
    const Value head = (iota(grid, 0) * number(x.dim(1))) + iota(grid, 1);
    const Value row = (head * number(rows_)) + row_numbers(grid, index);
    const Value draws = graph::splitmix::uniform_at(
        heads_.draws, (row * number(x.dim(kColumns))) + iota(grid, kColumns));
    const double kept = 1 - heads_.dropout;
    return select(draws < tensor::scalar(kept, DType::kF32),
                  x * tensor::scalar(kept > 0 ? 1 / kept : 0, x.dtype()), 0);
  }

 private:
  // Enough to fill a matrix unit, in whole tiles of a TPU's registers.
  static constexpr int64_t kMostRows = 128;
  static constexpr int64_t kTile = 8;

  Values for_each(const Values& initial, const graph::LoopBody& body) const {
    return count_ == 1 ? body(integer_constant(DType::kI64, 0), initial)
                       : loop(count_, initial, body);
  }

  // The added rows have no gradient, and so add nothing to any. A single row stands for all.
  Value padded(const Value& x) const {
    Ints added(x.rank());
    added[kRows] = x.dim(kRows) == rows_ ? (count_ * height_) - rows_ : 0;
    return pad(x, constant_like(x, 0), Ints(x.rank()), added);
  }

  Value unpadded(const Value& x) const { return narrow(x, kRows, 0, rows_); }

  Value rows_of(const Value& x, const Value& index) const {
    return x.dim(kRows) == rows_ ? block_of(padded(x), kRows, index, height_) : x;
  }

  Value row_numbers(graph::Shape grid, const Value& index) const {
    const Value first = index * integer_constant(index.dtype(), height_);
    return iota(grid, kRows) + convert(first, grid.dtype());
  }

  // In the operands' dtype, with the heads that share a key as one. A GPU's tensor cores and a
  // TPU's matrix unit take 16 bits on both sides.
  Value as_factor(const Value& x) const {
    const int64_t sharing = x.dim(1) / heads_.k.dim(1);
    return reshape(convert(x, heads_.q.dtype()),
                   Ints{x.dim(0), heads_.k.dim(1), sharing * height_, x.dim(kColumns)});
  }

  // Contracts a block's columns with that dim of the keys or the values.
  Value by_keys(const Value& block, const Value& keys, int64_t dim) const {
    const Value product = wide_dot(as_factor(block), keys, kBatchRank, kColumns, dim);
    return reshape(product, Ints{block.dim(0), block.dim(1), height_, product.dim(kColumns)});
  }

  Value over_rows(const Value& left, const Value& right) const {
    return wide_dot(as_factor(left), as_factor(right), kBatchRank, kRows, kRows);
  }

  Value scores_of(const Value& index) const {
    Value scores = by_keys(rows_of(heads_.q, index), heads_.k, kColumns) * scale_;
    if (heads_.mask) {
      scores =
          scores + broadcast(convert(rows_of(heads_.mask, index), scores.dtype()), scores.dims());
    }
    if (!heads_.is_causal) return scores;
    const graph::Shape grid = scores.shape().with(DType::kI32);
    return select(iota(grid, kColumns) <= row_numbers(grid, index), scores, lowest(scores.dtype()));
  }

  Value weights_of(const Value& index, const AttentionGradient& given) const {
    const Value scores = scores_of(index);
    Value weights = exp(scores - unreduce(rows_of(given.log_total, index), scores, kAlongRow));
    if (count_ * height_ != rows_) {
      // A mask's large number would overflow in the added rows.
      const graph::Shape grid = scores.shape().with(DType::kI32);
      weights = select(row_numbers(grid, index) < static_cast<double>(rows_), weights, 0);
    }
    if (!heads_.mask || !given.has_all_keys) return weights;
    // Where a mask's large number fills a row, the logarithm of the row's length is rounded away.
    const Value total = sum(weights, kAlongRow);
    return weights / unreduce(select(total == 0, 1, total), weights, kAlongRow);
  }

  Value with_mask_gradient(const Value& done, const Value& index, const Value& slopes) const {
    const Value block = summed_for_mask(heads_, slopes);
    return heads_.mask.dim(kRows) == 1 ? done + block : with_block(done, kRows, index, block);
  }

  const Heads& heads_;
  int64_t rows_;
  int64_t count_;
  int64_t height_;
  Value scale_;
};

}  // namespace

Values attend(const Heads& heads, bool is_whole) { return Blocks(heads, is_whole).forward(); }

Values attend_backward(const Heads& heads, const AttentionGradient& given, bool is_whole) {
  return Blocks(heads, is_whole).backward(given);
}

Value summed_for_mask(const Heads& heads, const Value& slopes) {
  Ints repeated;
  Ints dims = slopes.dims();
  for (int64_t dim = 0; dim < slopes.rank(); ++dim) {
    if (heads.mask.dim(dim) == 1) dims[repeated.emplace_back(dim)] = 1;
  }
  return reshape(sum(slopes, repeated), dims);
}

Value dropout_factors(const Heads& heads) {
  Ints dims = heads.q.dims();
  dims[kColumns] = heads.k.dim(kRows);
  const Value ones = broadcast(constant(math_type(heads.q.dtype()), 1), dims);
  return Blocks(heads, true).dropped(ones, integer_constant(DType::kI64, 0));
}

}  // namespace lockstep::ops
