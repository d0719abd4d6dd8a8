// `linear` as one op with one gradient op. PyTorch's decomposition into views and `addmm` is
// slower to record, and still serves every unusual case.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/linear_native.h>

#include "ops/call_checks.h"
#include "ops/host_calls.h"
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

// ATen's products use the processor's bf16 instructions, and Lockstep's kernel does not.
bool is_faster_in_aten(const Tensor& input, const Tensor& weight) {
  constexpr int64_t kFewestTerms = 1 << 22;
  return weight.scalar_type() == at::kBFloat16 && input.numel() * weight.size(0) >= kFewestTerms &&
         __builtin_cpu_supports("avx512bf16") && has_kernels();
}

// The products of one call.
struct Products {
  // As graph::dot, for two matrices.
  Value operator()(const Value& left, const Value& right, int64_t left_dim, int64_t right_dim,
                   const Value& bias = {}) const {
    if (!is_faster_in_aten(input, weight)) {
      const Value sums = dot(to_math(left), to_math(right), 0, left_dim, right_dim);
      return bias ? sums + broadcast(to_math(bias), sums.dims()) : sums;
    }
    using enum kernels::Layout;
    std::vector layouts{left_dim == 1 ? kRowMajor : kTransposed,
                        right_dim == 0 ? kRowMajor : kTransposed};
    if (bias) layouts.insert(layouts.begin(), kRowMajor);
    // Any tensor can stand for an operand.
    std::vector<c10::IValue> arguments(layouts.size(), weight);
    if (bias) arguments.insert(arguments.end(), {1, 1});
    const graph::Shape shape(left.dtype(), {left.dim(1 - left_dim), right.dim(1 - right_dim)});
    const Ints call = encode_aten_call({bias ? "aten::addmm" : "aten::mm", "out"}, arguments,
                                       layouts, std::array{kRowMajor});
    return custom_call(kernels::kAtenCall, bias ? Values{bias, left, right} : Values{left, right},
                       {&shape, 1}, call)[0];
  }

  Tensor result(const Value& value, at::IntArrayRef sizes) const {
    return tensor::holding(reshape(convert(value, tensor::dtype_of(input)), sizes));
  }

  const Tensor& input;
  const Tensor& weight;
};

Tensor linear(const Tensor& input, const Tensor& weight, const optional<Tensor>& given_bias) {
  const Tensor bias = given_bias.value_or(Tensor());
  if (!is_plain_call(input, weight, bias)) return at::native::linear(input, weight, given_bias);
  const runtime::DeviceScope scope(input.get_device());
  const Products product{input, weight};
  const Value offsets = bias.defined() ? tensor::read(bias) : Value();
  at::DimVector sizes(input.sizes());
  sizes.back() = weight.size(0);
  return product.result(product(as_rows(input), as_rows(weight), 1, 1, offsets), sizes);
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
  const Products product{input, weight};
  const Value rows = as_rows(grad);
  return {
      wanted[0] ? product.result(product(rows, as_rows(weight), 1, 0), input.sizes()) : Tensor(),
      wanted[1] ? product.result(product(rows, as_rows(input), 0, 0), weight.sizes()) : Tensor(),
      wanted[2] ? product.result(sum(to_math(rows), Ints{0}), weight.size(0)) : Tensor()};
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
