// `linear` as one op with one gradient op. PyTorch's decomposition into views and `addmm` is
// slower to record, and still serves every unusual case.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/linear_native.h>

#include "ops/call_checks.h"
#include "ops/hooks.h"
#include "ops/precision.h"
#include "runtime/process.h"

namespace lockstep::ops {
namespace {

using Gradients = std::tuple<Tensor, Tensor, Tensor>;

bool matches(const Tensor& x, const Tensor& weight) {
  return is_plain(x) && x.dim() > 0 && x.device() == weight.device() && x.dtype() == weight.dtype();
}

bool is_plain_call(const Tensor& input, const Tensor& weight, const Tensor& bias) {
  const optional<DType> dtype = tensor::find_dtype(weight.scalar_type());
  return dtype && is_float(*dtype) && matches(input, weight) && is_plain(weight) &&
         weight.dim() == 2 && input.size(-1) == weight.size(1) &&
         (!bias.defined() || (matches(bias, weight) && bias.sizes() == weight.sizes().slice(0, 1)));
}

Value as_rows(const Tensor& x) {
  return reshape(tensor::read(x), std::array{x.numel() / x.size(-1), x.size(-1)});
}

// As graph::dot, for two matrices.
Value product(const Value& left, const Value& right, int64_t left_dim, int64_t right_dim,
              const Value& bias = {}) {
  if (Value special = hooks::matrix_product(left, right, left_dim, right_dim, bias)) return special;
  const Value sums = wide_dot(left, right, 0, left_dim, right_dim);
  return bias ? sums + broadcast(to_math(bias), sums.dims()) : sums;
}

Tensor result_like(const Tensor& input, const Value& value, at::IntArrayRef sizes) {
  return tensor::holding(reshape(convert(value, tensor::dtype_of(input)), sizes));
}

Tensor linear(const Tensor& input, const Tensor& weight, const optional<Tensor>& given_bias) {
  const Tensor bias = given_bias.value_or(Tensor());
  if (!is_plain_call(input, weight, bias)) return at::native::linear(input, weight, given_bias);
  const runtime::DeviceScope scope(input.get_device());
  const Value offsets = bias.defined() ? tensor::read(bias) : Value();
  at::DimVector sizes(input.sizes());
  sizes.back() = weight.size(0);
  // A kernel takes the weight as it lies in memory.
  const bool is_turned = weight.stride(1) != 1 && weight.stride(0) == 1;
  const Value matrix = is_turned ? transpose(as_rows(weight), Ints{1, 0}) : as_rows(weight);
  return result_like(input, product(as_rows(input), matrix, 1, is_turned ? 0 : 1, offsets), sizes);
}

void route_linear(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Arguments arguments = Arguments(*stack).last(3);
  const bool is_one_op = is_plain_call(arguments[0].toTensor(), arguments[1].toTensor(),
                                       detail::tensor_or_undefined(arguments[2]));
  using enum c10::DispatchKey;
  op.callBoxedForDispatchKey(is_one_op ? Autograd : CompositeImplicitAutograd, *stack);
}

// In differentiable ops, for a gradient of the gradient.
Gradients composed_backward(const Tensor& input, const Tensor& grad, const Tensor& weight,
                            std::array<bool, 3> wanted) {
  const Tensor rows = grad.reshape({-1, weight.size(0)});
  return {wanted[0] ? grad.matmul(weight) : Tensor(),
          wanted[1] ? rows.t().mm(input.reshape({-1, weight.size(1)})) : Tensor(),
          wanted[2] ? rows.sum(0) : Tensor()};
}

Gradients linear_backward(const Tensor& input, const Tensor& grad, const Tensor& weight,
                          std::array<bool, 3> wanted) {
  if (at::GradMode::is_enabled() || !is_plain_call(input, weight, {}) || !matches(grad, weight) ||
      grad.numel() * weight.size(1) != input.numel() * grad.size(-1) ||
      grad.size(-1) != weight.size(0)) {
    return composed_backward(input, grad, weight, wanted);
  }
  const runtime::DeviceScope scope(input.get_device());
  const Value rows = as_rows(grad);
  return {wanted[0] ? result_like(input, product(rows, as_rows(weight), 1, 0), input.sizes())
                    : Tensor(),
          wanted[1] ? result_like(input, product(rows, as_rows(input), 0, 0), weight.sizes())
                    : Tensor(),
          wanted[2] ? result_like(input, sum(to_math(rows), Ints{0}), weight.size(0)) : Tensor()};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  m.impl("linear", TORCH_FN(linear));
  m.impl("linear_backward", TORCH_FN(linear_backward));
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, m) {
  m.impl("linear", torch::CppFunction::makeFromBoxedFunction<&route_linear>());
  m.impl("linear_backward", TORCH_FN(linear_backward));
}

}  // namespace lockstep::ops
