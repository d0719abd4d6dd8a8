// Cumulative ops. Each pass combines the second half of every block with the end of its first half,
// and the blocks double, so n elements take log n passes. Neighbours then share the rounding of all
// that precedes them, so that a sum of non-negative numbers never falls.

#include <ATen/core/Tensor.h>
#include <ATen/ops/cumprod_meta.h>
#include <ATen/ops/cumsum_meta.h>

#include <bit>

#include "ops/hooks.h"

namespace lockstep::ops {
namespace {

using graph::Combiner;

// `combine(earlier, later)` takes and returns values like `state`. It must leave `later` as it is
// when `earlier` is `neutral`.
template <class Combine>
Values scan(Values state, const Values& neutral, int64_t dim, const Combine& combine) {
  const int64_t rank = state.front().rank();
  dim = c10::maybe_wrap_dim(dim, rank);
  if (rank == 0 || state.front().size() == 0) return state;
  const Ints dims = state.front().dims();
  const auto length = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(dims[dim])));
  Ints padding(rank);
  padding[dim] = length - dims[dim];
  for (size_t i = 0; i < state.size(); ++i)
    state[i] = pad(state[i], neutral[i], Ints(rank), padding);
  const Ints padded = state.front().dims();
  const int64_t after = graph::product(std::span(dims).subspan(dim + 1));
  for (int64_t half = 1; half < length; half *= 2) {
    const Ints blocks{state.front().size() / (2 * half * after), 2 * half, after};
    const Value is_later =
        graph::iota({DType::kI64, blocks}, 1) >= integer_constant(DType::kI64, half);
    Values earlier;
    for (size_t i = 0; i < state.size(); ++i) {
      state[i] = reshape(state[i], blocks);
      earlier.push_back(
          select(is_later, broadcast(narrow(state[i], 1, half - 1, 1), blocks), neutral[i]));
    }
    state = combine(earlier, state);
  }
  for (Value& each : state) each = narrow(reshape(each, padded), dim, 0, dims[dim]);
  return state;
}

template <Combiner combiner>
Values accumulate(Outputs& out, const Value& input, int64_t dim) {
  require(out.dtype() != DType::kBool, kDType);
  const Value x = to_math(convert(input, out.dtype()));
  Values found = hooks::in_fewer_passes(
      {combiner == Combiner::kSum ? "aten::cumsum" : "aten::cumprod", "out"}, x,
      std::array<c10::IValue, 2>{c10::maybe_wrap_dim(dim, x.rank()), {}}, std::array{x.shape()});
  if (!found.empty()) return found;
  return scan({x}, {neutral_element(combiner, x.dtype())}, dim,
              [](const Values& a, const Values& b) {
                return Values{combiner == Combiner::kSum ? a[0] + b[0] : a[0] * b[0]};
              });
}

Value log_cumulative_sum(const Value& input, int64_t dim) {
  require(is_float(input.dtype()), kDType);
  const Value x = to_math(input);
  const Values sums = scan({x}, {lowest(x.dtype())}, dim, [](const Values& a, const Values& b) {
    // The difference of equal infinities would be NaN.
    const Value gap = select(a[0] == b[0], 0, abs(a[0] - b[0]));
    return Values{max(a[0], b[0]) + log1p(exp(-gap))};
  });
  return convert(sums[0], input.dtype());
}

// The last of equal extremes wins, and NaN beats every number.
template <Combiner combiner>
Values running_extreme(const Value& x, int64_t dim) {
  require(!is_complex(x.dtype()), kDType);
  const graph::Shape shape = x.shape().with(DType::kI64);
  Values found = hooks::in_fewer_passes(
      {combiner == Combiner::kMax ? "aten::cummax" : "aten::cummin", "out"}, x,
      std::array<c10::IValue, 1>{c10::maybe_wrap_dim(dim, x.rank())}, std::array{x.shape(), shape});
  if (!found.empty()) return found;
  const Value positions =
      x.rank() == 0 ? zeros(shape) : iota(shape, c10::maybe_wrap_dim(dim, x.rank()));
  const Values neutral{neutral_element(combiner, x.dtype()), constant_like(positions, 0)};
  return scan({x, positions}, neutral, dim, [](const Values& a, const Values& b) {
    const Value later_wins =
        is_nan(b[0]) | (combiner == Combiner::kMax ? b[0] >= a[0] : b[0] <= a[0]);
    return Values{select(later_wins, b[0], a[0]), select(later_wins, b[1], a[1])};
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  lower<at::meta::structured_cumsum>(m, "cumsum", accumulate<Combiner::kSum>);
  lower<at::meta::structured_cumprod>(m, "cumprod", accumulate<Combiner::kProduct>);
  lower(m, "_logcumsumexp", log_cumulative_sum);
  lower(m, "cummax", running_extreme<Combiner::kMax>);
  lower(m, "cummin", running_extreme<Combiner::kMin>);
}

}  // namespace lockstep::ops
