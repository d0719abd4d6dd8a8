// Softmax and its relatives.

#include <ATen/ops/_log_softmax_backward_data_meta.h>
#include <ATen/ops/_log_softmax_meta.h>
#include <ATen/ops/_softmax_backward_data_meta.h>
#include <ATen/ops/_softmax_meta.h>

#include "ops/host_calls.h"

namespace lockstep::ops {
namespace {

using kernels::Softmax;

// Empty unless the kernel applies.
Value by_kernel(const char* kernel, Softmax kind, Values operands, int64_t dim) {
  const Value& x = operands.front();
  if (!suits_kernels(x) || x.rank() == 0 || wrap_dims(dim, x.rank()).front() != x.rank() - 1 ||
      x.dims().back() < 8) {
    return {};
  }
  const graph::Shape shape = x.shape().with(DType::kF32);
  for (Value& operand : operands) operand = to_math(operand);
  return custom_call(kernel, std::move(operands), {&shape, 1}, Ints{static_cast<int64_t>(kind)})[0];
}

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
  require(is_float(x.dtype()) && !half_to_float);
  if (Value y = by_kernel(kernels::kSoftmax, Softmax::kPlain, {x}, dim)) return y;
  const Value weights = exp(shifted(x, dim));
  return weights / sum_along(weights, dim);
}

Value log_softmax(const Value& input, int64_t dim, bool half_to_float) {
  require(is_float(input.dtype()) && !half_to_float);
  if (Value y = by_kernel(kernels::kSoftmax, Softmax::kLog, {input}, dim)) return y;
  const Value x = shifted(input, dim);
  const Ints dims = wrap_dims(dim, x.rank());
  return x - unreduce(log(sum(exp(x), dims)), x, dims);
}

// A row that is masked throughout gives zeros, not NaN.
Value safe_softmax(const Value& input, int64_t dim, optional<at::ScalarType> dtype) {
  const Value x = dtype ? convert(input, tensor::to_dtype(*dtype)) : input;
  if (const Value y = by_kernel(kernels::kSoftmax, Softmax::kSafe, {x}, dim))
    return convert(y, x.dtype());
  const Value result = softmax(x, dim, false);
  return convert(select(max_along(to_math(x), dim) == lowest(result.dtype()), 0, result),
                 x.dtype());
}

Value softmax_backward(const Value& grad, const Value& output, int64_t dim) {
  require(is_float(grad.dtype()) && grad.shape() == output.shape());
  if (Value slope = by_kernel(kernels::kSoftmaxBackward, Softmax::kPlain, {grad, output}, dim))
    return slope;
  const Value g = to_math(grad);
  const Value y = to_math(output);
  return y * (g - sum_along(g * y, dim));
}

Value log_softmax_backward(const Value& grad, const Value& output, int64_t dim) {
  require(is_float(grad.dtype()) && grad.shape() == output.shape());
  if (Value slope = by_kernel(kernels::kSoftmaxBackward, Softmax::kLog, {grad, output}, dim))
    return slope;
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
