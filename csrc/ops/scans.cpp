// Cumulative ops. Each pass combines every element with the one a distance before it, and the
// distance doubles, so n elements take log n passes.

#include <ATen/core/Tensor.h>
#include <ATen/ops/cumprod_meta.h>
#include <ATen/ops/cumsum_meta.h>

#include "ops/lowering.h"

namespace lockstep::ops {
namespace {

using graph::Combiner;

// `combine(earlier, later)` takes and returns values like `state`. It must leave `later` as it is
// when `earlier` is `neutral`.
template <class Combine>
Values scan(Values state, const Values& neutral, int64_t dim, const Combine& combine) {
  const int64_t rank = state.front().rank();
  dim = c10::maybe_wrap_dim(dim, rank);
  const int64_t length = rank == 0 ? 1 : state.front().dim(dim);
  for (int64_t distance = 1; distance < length; distance *= 2) {
    Ints front(rank);
    front[dim] = distance;
    Values earlier;
    for (size_t i = 0; i < state.size(); ++i) {
      earlier.push_back(
          pad(narrow(state[i], dim, 0, length - distance), neutral[i], front, Ints(rank)));
    }
    state = combine(earlier, state);
  }
  return state;
}

template <Combiner combiner>
Values accumulate(Outputs& out, const Value& input, int64_t dim) {
  require(out.dtype() != DType::kBool, kDType);
  const Value x = to_math(convert(input, out.dtype()));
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
