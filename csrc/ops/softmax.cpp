// Softmax and its relatives.

#include <ATen/ops/_log_softmax_backward_data_meta.h>
#include <ATen/ops/_log_softmax_meta.h>
#include <ATen/ops/_softmax_backward_data_meta.h>
#include <ATen/ops/_softmax_meta.h>

#include "ops/hooks.h"

namespace lockstep::ops {
namespace {

Value sum_along(const Value& x, int64_t dim) {
  const Ints dims = wrap_dims(dim, x.rank());
  return unreduce(sum(x, dims), x, dims);
}

Value max_along(const Value& x, int64_t dim) {
  const Ints dims = wrap_dims(dim, x.rank());
  return unreduce(reduce(graph::Combiner::kMax, x, dims), x, dims);
}

Value shifted(const Value& input, int64_t dim) {
  const Value x = to_math(input);
  return x - max_along(x, dim);
}

Value softmax(const Value& x, int64_t dim, bool half_to_float) {
  require(is_float(x.dtype()) && !half_to_float, "the dtype, or half_to_float");
  if (Value y = hooks::softmax(Softmax::kPlain, x, dim)) return y;
  const Value weights = exp(shifted(x, dim));
  return weights / sum_along(weights, dim);
}

Value log_softmax(const Value& input, int64_t dim, bool half_to_float) {
  require(is_float(input.dtype()) && !half_to_float, "the dtype, or half_to_float");
  if (Value y = hooks::softmax(Softmax::kLog, input, dim)) return y;
  const Value x = shifted(input, dim);
  const Ints dims = wrap_dims(dim, x.rank());
  return x - unreduce(log(sum(exp(x), dims)), x, dims);
}

// A row that is masked throughout gives zeros, not NaN.
Value safe_softmax(const Value& input, int64_t dim, optional<at::ScalarType> dtype) {
  const Value x = dtype ? convert(input, tensor::to_dtype(*dtype)) : input;
  if (const Value y = hooks::softmax(Softmax::kSafe, x, dim)) return convert(y, x.dtype());
  const Value result = softmax(x, dim, false);
  return convert(select(max_along(to_math(x), dim) == lowest(result.dtype()), 0, result),
                 x.dtype());
}

Value softmax_backward(const Value& grad, const Value& output, int64_t dim) {
  require(is_float(grad.dtype()) && grad.shape() == output.shape(), kShapesOrDTypes);
  if (Value slope = hooks::softmax_backward(Softmax::kPlain, grad, output, dim)) return slope;
  const Value g = to_math(grad);
  const Value y = to_math(output);
  return y * (g - sum_along(g * y, dim));
}

Value log_softmax_backward(const Value& grad, const Value& output, int64_t dim) {
  require(is_float(grad.dtype()) && grad.shape() == output.shape(), kShapesOrDTypes);
  if (Value slope = hooks::softmax_backward(Softmax::kLog, grad, output, dim)) return slope;
  const Value g = to_math(grad);
  return g - exp(to_math(output)) * sum_along(g, dim);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  using namespace at::meta;
  lower<structured__softmax>(m, "_softmax", softmax);
  lower<structured__log_softmax>(m, "_log_softmax", log_softmax);
  lower(m, "_safe_softmax", safe_softmax);
  lower<structured__softmax_backward_data>(m, "_softmax_backward_data", softmax_backward);
  lower<structured__log_softmax_backward_data>(m, "_log_softmax_backward_data",
                                               log_softmax_backward);
}

}  // namespace lockstep::ops
