// Activation functions and their gradients.

#include <ATen/ops/elu_backward_meta.h>
#include <ATen/ops/elu_meta.h>
#include <ATen/ops/gelu_backward_meta.h>
#include <ATen/ops/gelu_meta.h>
#include <ATen/ops/hardshrink_backward_meta.h>
#include <ATen/ops/hardshrink_meta.h>
#include <ATen/ops/hardsigmoid_backward_meta.h>
#include <ATen/ops/hardsigmoid_meta.h>
#include <ATen/ops/leaky_relu_backward_meta.h>
#include <ATen/ops/leaky_relu_meta.h>
#include <ATen/ops/mish_meta.h>
#include <ATen/ops/sigmoid_backward_meta.h>
#include <ATen/ops/sigmoid_meta.h>
#include <ATen/ops/silu_backward_meta.h>
#include <ATen/ops/silu_meta.h>
#include <ATen/ops/softplus_backward_meta.h>
#include <ATen/ops/softplus_meta.h>
#include <ATen/ops/softshrink_backward_meta.h>
#include <ATen/ops/softshrink_meta.h>
#include <ATen/ops/tanh_backward_meta.h>
#include <ATen/ops/threshold_backward_meta.h>
#include <ATen/ops/threshold_meta.h>

#include <numbers>

#include "graph/gelu.h"
#include "ops/pointwise.h"

namespace lockstep::ops {
namespace {

constexpr double kGeluLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715 * kGeluLinear;

// Tests for the dead zone, not its complement, so NaN passes through.
Value threshold(const Value& x, const Value& limit, const Value& fill) {
  return select(x <= limit, fill, x);
}

Value threshold_backward(const Value& grad, const Value& x, const Value& limit) {
  return select(x <= limit, 0, grad);
}

// Half of 1 + tanh(u) is the sigmoid of 2u, which is quicker and does not cancel.
Value gelu_gate(const Value& x) { return sigmoid(x * (kGeluLinear + kGeluCubic * square(x))); }

bool is_tanh(std::string_view approximate) {
  require(approximate == "none" || approximate == "tanh", "the approximation");
  return approximate == "tanh";
}

Value gelu(const Value& x, std::string_view approximate) {
  return is_tanh(approximate) ? x * gelu_gate(x) : graph::gelu(x);
}

Value gelu_backward(const Value& grad, const Value& x, std::string_view approximate) {
  if (!is_tanh(approximate)) return grad * gelu_slope(x);
  const Value gate = gelu_gate(x);
  const Value inner_slope = kGeluLinear + (3 * kGeluCubic) * square(x);
  return grad * (gate + x * (gate * (1 - gate)) * inner_slope);
}

Value silu_backward(const Value& grad, const Value& x) {
  const Value s = sigmoid(x);
  return grad * s * (1 + x * (1 - s));
}

Value softplus(const Value& x, const Value& beta, const Value& limit) {
  return select(x * beta > limit, x, log1p(exp(x * beta)) / beta);
}

Value softplus_backward(const Value& grad, const Value& x, const Value& beta, const Value& limit) {
  return select(x * beta > limit, grad, grad * sigmoid(x * beta));
}

Value hardtanh(const Value& x, const Scalar& low, const Scalar& high) {
  const bool is_unsigned = is_integer(x.dtype()) && !is_signed(x.dtype());
  require(!is_unsigned || (low.toDouble() >= 0 && high.toDouble() >= 0), "a negative bound");
  return min(max(x, tensor::checked_scalar(low, x.dtype())),
             tensor::checked_scalar(high, x.dtype()));
}

Value hardtanh_backward(const Value& grad, const Value& x, const Value& low, const Value& high) {
  return select((x <= low) | (x >= high), 0, grad);
}

Value hardsigmoid(const Value& x) { return min(max(x + 3, 0), 6) / 6; }

Value hardswish_backward(const Value& grad, const Value& x) {
  return select(x <= -3, 0, select(x < 3, grad * (x / 3 + 0.5), grad));
}

Value elu(const Value& x, const Value& alpha, const Value& scale, const Value& input_scale) {
  return select(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale));
}

Value elu_backward(const Value& grad, const Value& alpha, const Value& scale,
                   const Value& input_scale, bool is_result, const Value& x) {
  const Value curve = is_result ? x + alpha * scale : alpha * scale * exp(x * input_scale);
  return grad * select(x <= 0, curve * input_scale, scale);
}

Value mish_backward(const Value& grad, const Value& x) {
  const Value t = tanh(log1p(exp(x)));
  return grad * (t + x * sigmoid(x) * (1 - square(t)));
}

Value shrink_backward(const Value& grad, const Value& x, const Value& limit) {
  return select(abs(x) <= limit, 0, grad);
}

// The second result is scratch space for the CPU's gradient, which ours does without.
Values log_sigmoid(const Value& input) {
  require(is_float(input.dtype()), kDType);
  const Value x = to_math(input);
  const Value tail = exp(-abs(x));
  return {convert(min(x, 0) - log1p(tail), input.dtype()), convert(tail, input.dtype())};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  using namespace at::meta;
  using V = const Value&;

  pointwise<UnaryMeta>(m, "relu", kNumbers, [](V x) { return max(x, 0); });
  pointwise<structured_threshold>(m, "threshold", kNumbers, threshold);
  pointwise<structured_threshold_backward>(m, "threshold_backward", kNumbers, threshold_backward);
  pointwise<structured_leaky_relu>(m, "leaky_relu", kFloats,
                                   [](V x, V slope) { return select(x > 0, x, x * slope); });
  pointwise<structured_leaky_relu_backward>(
      m, "leaky_relu_backward", kFloats,
      [](V grad, V x, V slope) { return select(x > 0, grad, grad * slope); });
  pointwise<structured_sigmoid>(m, "sigmoid", kFloats, graph::sigmoid);
  pointwise<structured_sigmoid_backward>(m, "sigmoid_backward", kFloats,
                                         [](V grad, V y) { return grad * (1 - y) * y; });
  pointwise<structured_tanh_backward>(m, "tanh_backward", kFloats,
                                      [](V grad, V y) { return grad * (1 - square(y)); });
  pointwise<structured_gelu>(m, "gelu", kFloats, gelu);
  pointwise<structured_gelu_backward>(m, "gelu_backward", kFloats, gelu_backward);
  pointwise<structured_silu>(m, "silu", kFloats, [](V x) { return x * sigmoid(x); });
  pointwise<structured_silu_backward>(m, "silu_backward", kFloats, silu_backward);
  pointwise<structured_softplus>(m, "softplus", kFloats, softplus);
  pointwise<structured_softplus_backward>(m, "softplus_backward", kFloats, softplus_backward);
  pointwise<UnaryMeta>(m, "hardtanh", kNumbers, hardtanh);
  pointwise<BinaryMeta>(m, "hardtanh_backward", kFloats, hardtanh_backward);
  pointwise<structured_hardsigmoid>(m, "hardsigmoid", kFloats, hardsigmoid);
  pointwise<structured_hardsigmoid_backward>(m, "hardsigmoid_backward", kFloats, [](V grad, V x) {
    return select((x > -3) & (x < 3), grad / 6, 0);
  });
  pointwise<UnaryMeta>(m, "hardswish", kFloats, [](V x) { return x * hardsigmoid(x); });
  pointwise<BinaryMeta>(m, "hardswish_backward", kFloats, hardswish_backward);
  pointwise<structured_elu>(m, "elu", kFloats, elu);
  pointwise<structured_elu_backward>(m, "elu_backward", kFloats, elu_backward);
  pointwise<structured_mish>(m, "mish", kFloats, [](V x) { return x * tanh(log1p(exp(x))); });
  pointwise<BinaryMeta>(m, "mish_backward", kFloats, mish_backward);
  pointwise<structured_hardshrink>(m, "hardshrink", kFloats | kRoundScalars,
                                   [](V x, V limit) { return select(abs(x) <= limit, 0, x); });
  pointwise<structured_softshrink>(m, "softshrink", kFloats,
                                   [](V x, V limit) { return x - min(max(x, -limit), limit); });
  pointwise<structured_hardshrink_backward>(m, "hardshrink_backward", kFloats | kRoundScalars,
                                            shrink_backward);
  pointwise<structured_softshrink_backward>(m, "softshrink_backward", kFloats | kRoundScalars,
                                            shrink_backward);
  lower(m, "log_sigmoid_forward", log_sigmoid);
  pointwise<BinaryMeta>(m, "log_sigmoid_backward", kFloats,
                        [](V grad, V x) { return grad * sigmoid(-x); });
}

}  // namespace lockstep::ops
