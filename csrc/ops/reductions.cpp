// Reductions. Each drops its dims; `Outputs` restores them for `keepdim`.

#include <ATen/core/Tensor.h>
#include <ATen/ops/all_meta.h>
#include <ATen/ops/amax_meta.h>
#include <ATen/ops/amin_meta.h>
#include <ATen/ops/aminmax_meta.h>
#include <ATen/ops/any_meta.h>
#include <ATen/ops/argmax_meta.h>
#include <ATen/ops/argmin_meta.h>
#include <ATen/ops/linalg_vector_norm_meta.h>
#include <ATen/ops/logsumexp_native.h>
#include <ATen/ops/max_meta.h>
#include <ATen/ops/mean_meta.h>
#include <ATen/ops/min_meta.h>
#include <ATen/ops/norm_meta.h>
#include <ATen/ops/prod_meta.h>
#include <ATen/ops/sum_meta.h>

#include <cmath>

#include "ops/call_checks.h"
#include "ops/lowering.h"
#include "runtime/process.h"

namespace lockstep::ops {
namespace {

using graph::Combiner;

double count_of(const Value& x, const Ints& dims) {
  return static_cast<double>(graph::product(graph::pick(x.dims(), dims)));
}

Value total(Outputs& out, const Value& x, at::IntArrayRef dims) {
  return sum(to_math(convert(x, out.dtype())), wrap_dims(dims, x.rank()));
}

Value mean(Outputs& out, const Value& x, at::IntArrayRef dims) {
  require(is_float(out.dtype()) || is_complex(out.dtype()), kDType);
  return total(out, x, dims) / count_of(x, wrap_dims(dims, x.rank()));
}

// The variance of `scale` times the input. Eager squares in double, so float32's squares are
// brought into range by a power of two.
struct Spread {
  Value variance;
  Value scale;
};

Spread spread_of(Outputs& out, const Value& input, at::IntArrayRef given_dims,
                 const optional<Scalar>& correction, bool keepdim) {
  const Ints dims = wrap_dims(given_dims, input.rank());
  const double count = count_of(input, dims);
  const double freedom = std::max(0.0, count - (correction ? correction->toDouble() : 1));
  require(is_float(input.dtype()) && (!out[0].defined() || out.dtype() == input.dtype()),
          kMixedDTypes);
  Ints sizes = input.dims();
  for (const int64_t dim : dims) sizes[dim] = 1;
  if (!keepdim) sizes = graph::pick(sizes, graph::other_dims(input.rank(), dims));
  if (freedom == 0) {
    TORCH_WARN(
        "var(): degrees of freedom is <= 0. The correction should be less than the number of "
        "reduced elements.");
  }
  for (size_t i = 0; i < out.size(); ++i)
    out.declare(i, sizes, {}, tensor::to_scalar_type(input.dtype()));
  const Value x = to_math(input);
  // From the middle of their range, equal numbers are all 0 and no sum overflows.
  const Value top = reduce(Combiner::kMax, x, dims) / 2;
  const Value bottom = reduce(Combiner::kMin, x, dims) / 2;
  const Value reach = top - bottom;
  const Value scale =
      select(reach > 0x1p40, 0x1p-80, select(reach < 0x1p-40, 0x1p80, constant_like(reach, 1)));
  const Value y = (x - unreduce(top + bottom, x, dims)) * unreduce(scale, x, dims);
  return {sum(square(y - unreduce(sum(y, dims) / count, y, dims)), dims) / freedom, scale};
}

Value variance(Outputs& out, const Value& x, at::IntArrayRef dims,
               const optional<Scalar>& correction, bool keepdim) {
  const Spread spread = spread_of(out, x, dims, correction, keepdim);
  return spread.variance / spread.scale / spread.scale;
}

Value deviation(Outputs& out, const Value& x, at::IntArrayRef dims,
                const optional<Scalar>& correction, bool keepdim) {
  const Spread spread = spread_of(out, x, dims, correction, keepdim);
  return sqrt(spread.variance) / spread.scale;
}

template <auto spread>
Values with_mean(Outputs& out, const Value& x, at::IntArrayRef dims,
                 const optional<Scalar>& correction, bool keepdim) {
  return {spread(out, x, dims, correction, keepdim), mean(out, x, dims)};
}

Value product_along(Outputs& out, const Value& x, int64_t dim) {
  return reduce(Combiner::kProduct, to_math(convert(x, out.dtype())), wrap_dims(dim, x.rank()));
}

Value product_of_all(Outputs& out, const Value& x, optional<at::ScalarType> dtype) {
  const bool is_counted = is_integer(x.dtype()) || x.dtype() == DType::kBool;
  out.declare(0, {}, {},
              dtype.value_or(is_counted ? at::kLong : tensor::to_scalar_type(x.dtype())));
  return product_along(out, flatten(x), 0);
}

template <Combiner combiner>
Value extreme(const Value& x, at::IntArrayRef dims) {
  const Ints reduced = wrap_dims(dims, x.rank());
  require(!is_complex(x.dtype()) && count_of(x, reduced) > 0, kShapesOrDTypes);
  return reduce(combiner, x, reduced);
}

template <Combiner combiner>
Value extreme_of_all(const Value& x) {
  return extreme<combiner>(x, {});
}

// The first of equal extremes wins, and NaN beats every number.
template <Combiner combiner>
Values extreme_and_position(const Value& input, int64_t dim) {
  const Value x = input.rank() == 0 ? flatten(input) : input;
  const Ints dims = wrap_dims(dim, x.rank());
  const Value best = extreme<combiner>(x, dims);
  const Value positions = iota(x.shape().with(DType::kI64), dims[0]);
  const Value wins = (x == unreduce(best, x, dims)) | is_nan(x);
  return {best, reduce(Combiner::kMin, select(wins, positions, highest(DType::kI64)), dims)};
}

template <Combiner combiner>
Value position(const Value& x, optional<int64_t> dim) {
  require(x.dtype() != DType::kBool, kDType);
  return extreme_and_position<combiner>(dim ? x : flatten(x), dim.value_or(0))[1];
}

template <class Whole, class Dim, class Dims, Combiner combiner>
void lower_logical(torch::Library& library, const std::string& name) {
  // Unlike other reductions, these take an empty list to mean no dims.
  const auto over = [](const Value& x, at::OptionalIntArrayRef dims) {
    Value truth = convert(x, DType::kBool);
    if (dims && dims->empty()) return truth;
    return reduce(combiner, truth, wrap_dims(dims.value_or(at::IntArrayRef()), x.rank()));
  };
  lower<Whole>(library, name.c_str(), [over](const Value& x) { return over(x, std::nullopt); });
  lower<Dim>(library, (name + ".dim").c_str(),
             [over](const Value& x, int64_t dim) { return over(x, at::IntArrayRef(dim)); });
  lower<Dims>(library, (name + ".dims").c_str(), over);
}

Value vector_norm(Outputs& out, const Value& input, const Scalar& given_order,
                  at::IntArrayRef given_dims) {
  require(is_float(real_type(input.dtype())), kDType);
  const Ints dims = wrap_dims(given_dims, input.rank());
  const Value terms = to_math(convert(is_complex(input.dtype()) ? abs(input) : input, out.dtype()));
  const double order = given_order.toDouble();
  if (order == 2 && count_of(terms, dims) != 1) return sqrt(sum(square(terms), dims));
  const Value x = abs(terms);
  if (order == 0) return sum(convert(x != 0, x.dtype()), dims);
  if (order == 1 || count_of(x, dims) == 1) return sum(x, dims);
  if (std::isinf(order)) return reduce(order > 0 ? Combiner::kMax : Combiner::kMin, x, dims);
  return pow(sum(pow(x, constant_like(x, order)), dims), constant_like(x, 1 / order));
}

Value norm(Outputs& out, const Value& x, const optional<Scalar>& order, at::IntArrayRef dims) {
  require(x.size() > 0, kNoElements);
  return vector_norm(out, x, order.value_or(2), dims);
}

// PyTorch's composition is ten ops to record, and serves every unusual case.
Tensor logsumexp(const Tensor& self, at::IntArrayRef given_dims, bool keepdim) {
  const optional<DType> dtype = tensor::find_dtype(self.scalar_type());
  if (!is_plain(self) || self.dim() == 0 || given_dims.empty() || !dtype || !is_float(*dtype))
    return at::native::logsumexp(self, given_dims, keepdim);
  const runtime::DeviceScope scope(self.get_device());
  const Ints dims = wrap_dims(given_dims, self.dim());
  const Value x = to_math(tensor::read(self));
  const Value top = reduce(Combiner::kMax, x, dims);
  const Value origin = select(abs(top) == highest(x.dtype()), 0, top);
  const Value result = log(sum(exp(x - unreduce(origin, x, dims)), dims)) + origin;
  Ints kept = x.dims();
  for (const int64_t dim : dims) kept[dim] = 1;
  return tensor::holding(reshape(convert(result, *dtype), keepdim ? kept : result.dims()));
}

Values both_extremes(const Value& x, optional<int64_t> dim) {
  const Ints dims = dim ? Ints{*dim} : Ints();
  return {extreme<Combiner::kMin>(x, dims), extreme<Combiner::kMax>(x, dims)};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  using namespace at::meta;
  constexpr Combiner kMax = Combiner::kMax;
  constexpr Combiner kMin = Combiner::kMin;

  lower<structured_sum_dim_IntList>(m, "sum.dim_IntList", total);
  lower<structured_mean_dim>(m, "mean.dim", mean);
  lower(m, "var.correction", variance);
  lower(m, "std.correction", deviation);
  lower<structured_linalg_vector_norm>(m, "linalg_vector_norm", vector_norm);
  lower(m, "max", extreme_of_all<kMax>);
  lower(m, "min", extreme_of_all<kMin>);
  lower<structured_amax>(m, "amax", extreme<kMax>);
  lower<structured_amin>(m, "amin", extreme<kMin>);
  lower<structured_max_dim>(m, "max.dim", extreme_and_position<kMax>);
  lower<structured_min_dim>(m, "min.dim", extreme_and_position<kMin>);
  lower<structured_argmax>(m, "argmax", position<kMax>);
  lower<structured_argmin>(m, "argmin", position<kMin>);
  lower_logical<structured_all, structured_all_dim, structured_all_dims, kMin>(m, "all");
  lower_logical<structured_any, structured_any_dim, structured_any_dims, kMax>(m, "any");
  lower<structured_aminmax>(m, "aminmax", both_extremes);
  lower<structured_norm_ScalarOpt_dim>(m, "norm.ScalarOpt_dim", norm);
  lower<structured_norm_ScalarOpt_dim_dtype>(m, "norm.ScalarOpt_dim_dtype", norm);
  lower(m, "var_mean.correction", with_mean<variance>);
  lower(m, "std_mean.correction", with_mean<deviation>);
  lower<structured_prod_dim_int>(m, "prod.dim_int", product_along);
  lower(m, "prod", product_of_all);
  m.impl("logsumexp", TORCH_FN(logsumexp));
}

}  // namespace lockstep::ops
