// Convolution and its gradients.

#include "graph/convolution.h"

#include <ATen/native/ConvUtils.h>

#include "ops/hooks.h"
#include "ops/precision.h"

namespace lockstep::ops {
namespace {

using graph::Unknown;

at::MemoryFormat convolution_format(const Tensor& input, const Tensor& weight) {
  const at::MemoryFormat format = input.suggest_memory_format();
  return format != at::MemoryFormat::Contiguous ? format : weight.suggest_memory_format();
}

Ints per_dim(const c10::IValue& argument, int64_t count) {
  const Ints numbers = argument.toIntVector();
  require(numbers.size() == 1 || std::ssize(numbers) == count, kShapes);
  return numbers.size() == 1 ? Ints(count, numbers[0]) : numbers;
}

// From the arguments that start with the stride.
graph::Window window_of(Arguments arguments, int64_t count) {
  return {per_dim(arguments[0], count), per_dim(arguments[1], count), per_dim(arguments[2], count),
          arguments[5].toInt()};
}

Value solve(Unknown unknown, const Tensor& first, const Tensor& second, const graph::Window& window,
            const Tensor& result, const Value& bias = {}) {
  const graph::IntSpan dims = result.sizes();
  const Value a = tensor::read(first);
  const Value b = tensor::read(second);
  Value sums =
      first.itemsize() == 2 ? hooks::narrow_convolve(unknown, a, b, window, dims, bias) : Value();
  if (sums) return sums;
  sums = hooks::convolve(unknown, a, b, window, dims);
  if (!sums) {
    sums = convolve(unknown, to_math(a), to_math(b), window, dims,
                    precision_of(Product::kConvolution, a.dtype()));
  }
  return bias ? sums + broadcast_in_dims(to_math(bias), dims, Ints{1}) : sums;
}

void convolution(Arguments arguments, Outputs& out) {
  const Tensor& input = arguments[0].toTensor();
  const Tensor& weight = arguments[1].toTensor();
  const Tensor& bias = detail::tensor_or_undefined(arguments[2]);
  require_one_float_dtype({&input, &weight, &bias});
  require(weight.dim() >= 3 && weight.dim() <= 5 && input.dim() == weight.dim(), kShapes);
  const int64_t count = weight.dim() - 2;
  const graph::Window window = window_of(arguments.subspan(3), count);
  const auto& [stride, padding, dilation, groups] = window;
  const bool transposed = arguments[6].toBool();
  const Ints extra = per_dim(arguments[7], count);
  require(groups > 0, "the number of groups");
  for (int64_t i = 0; transposed && i < count; ++i)
    require(extra[i] < std::max(stride[i], dilation[i]), "the output padding");

  // Called for its checks, which are eager's.
  const auto symbolic = [](const Ints& numbers) { return c10::fromIntArrayRefSlow(numbers); };
  at::native::select_conv_backend(input, weight, bias, symbolic(stride), symbolic(padding),
                                  symbolic(dilation), transposed, symbolic(extra), groups,
                                  std::nullopt);
  const Ints sizes =
      transposed
          ? at::native::conv_input_size(input.sizes(), weight.sizes(), padding, extra, stride,
                                        dilation, groups)
          : at::native::conv_output_size(input.sizes(), weight.sizes(), padding, stride, dilation);
  require(std::ranges::min(sizes) > 0, kShapes);
  out.declare(0, sizes,
              at::detail::empty_meta(sizes, at::kByte, convolution_format(input, weight)).strides(),
              input.scalar_type());
  if (out.are_empty()) return;
  require(input.numel() > 0 && weight.numel() > 0, kNoElements);
  if (hooks::convolution(arguments, out, window)) return;
  // A transposed convolution is the gradient of an ordinary one.
  out.put(0, solve(transposed ? Unknown::kInput : Unknown::kOutput, input, weight, window, out[0],
                   bias.defined() ? tensor::read(bias) : Value()));
}

void convolution_backward(Arguments arguments, Outputs& out) {
  const Tensor& grad = arguments[0].toTensor();
  const Tensor& input = arguments[1].toTensor();
  const Tensor& weight = arguments[2].toTensor();
  require_one_float_dtype({&grad, &input, &weight});
  require(weight.dim() >= 3 && input.dim() == weight.dim() && grad.dim() == weight.dim(), kShapes);
  const graph::Window window = window_of(arguments.subspan(4), weight.dim() - 2);
  const bool transposed = arguments[7].toBool();
  // The two sides of the ordinary convolution. A kernel must not be given sizes that do not fit.
  const Tensor& source = transposed ? grad : input;
  const Tensor& target = transposed ? input : grad;
  require(
      grad.size(0) == input.size(0) && target.size(1) == weight.size(0) &&
          source.size(1) == weight.size(1) * window.groups && std::ranges::min(window.stride) > 0 &&
          std::ranges::min(window.dilation) > 0 && std::ranges::min(window.padding) >= 0 &&
          (transposed || grad.sizes() == at::native::conv_output_size(input.sizes(), weight.sizes(),
                                                                      window.padding, window.stride,
                                                                      window.dilation)),
      kShapes);
  const auto wanted = arguments.back().to<std::array<bool, 3>>();
  if (wanted[0]) out.declare_like(0, input, convolution_format(input, weight));
  if (wanted[1]) out.declare_like(1, weight, convolution_format(input, weight));
  if (wanted[2]) out.declare(2, {grad.size(1)}, {}, grad.scalar_type());
  if (out.are_empty()) return;
  require(input.numel() > 0 && weight.numel() > 0, kNoElements);
  if (hooks::convolution_backward(arguments, out, window)) return;
  if (wanted[0])
    out.put(0, solve(transposed ? Unknown::kOutput : Unknown::kInput, grad, weight, window, input));
  if (wanted[1]) out.put(1, solve(Unknown::kWeight, target, source, window, weight));
  if (wanted[2])
    out.put(2, sum(to_math(tensor::read(grad)), graph::other_dims(grad.dim(), Ints{1})));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  register_forms(m, "convolution", convolution);
  register_forms(m, "convolution_backward", convolution_backward);
}

}  // namespace lockstep::ops
