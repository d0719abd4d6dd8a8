// Convolution, which programs hand to ATen. Images travel channels-last, which oneDNN
// prefers, and the layout pass keeps them so from one call to the next.

#include <ATen/native/ConvUtils.h>

#include "ops/host_calls.h"

namespace lockstep::ops {
namespace {

using kernels::Layout;

// ATen converts a weight and its gradient to the images' format on every call. Where the weight is
// the larger, converting the images is cheaper.
Layout image_layout(const Tensor& input, const Tensor& weight, const Tensor& output) {
  const bool is_pointwise = weight.numel() == weight.size(0) * weight.size(1);
  return is_pointwise || weight.numel() < input.numel() + output.numel() ? Layout::kChannelsLast
                                                                         : Layout::kRowMajor;
}

at::MemoryFormat convolution_format(const Tensor& input, const Tensor& weight) {
  const at::MemoryFormat format = input.suggest_memory_format();
  return format != at::MemoryFormat::Contiguous ? format : weight.suggest_memory_format();
}

Ints per_dim(const c10::IValue& argument, int64_t count) {
  const Ints numbers = argument.toIntVector();
  require(numbers.size() == 1 || std::ssize(numbers) == count);
  return numbers.size() == 1 ? Ints(count, numbers[0]) : numbers;
}

void convolution(Arguments arguments, Outputs& out) {
  const Tensor& input = arguments[0].toTensor();
  const Tensor& weight = arguments[1].toTensor();
  const Tensor& bias = detail::tensor_or_undefined(arguments[2]);
  require_one_float_dtype({&input, &weight, &bias});
  require(weight.dim() >= 3 && weight.dim() <= 5 && input.dim() == weight.dim());
  const int64_t count = weight.dim() - 2;
  const Ints stride = per_dim(arguments[3], count);
  const Ints padding = per_dim(arguments[4], count);
  const Ints dilation = per_dim(arguments[5], count);
  const bool transposed = arguments[6].toBool();
  const Ints extra = per_dim(arguments[7], count);
  const int64_t groups = arguments[8].toInt();
  require(groups > 0);
  for (int64_t i = 0; transposed && i < count; ++i)
    require(extra[i] < std::max(stride[i], dilation[i]));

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
  require(std::ranges::min(sizes) > 0);
  out.declare(0, sizes,
              at::detail::empty_meta(sizes, at::kByte, convolution_format(input, weight)).strides(),
              input.scalar_type());
  call_aten({"aten::convolution", ""}, arguments, out,
            {.images = image_layout(input, weight, out[0]), .weight_argument = 1});
}

void convolution_backward(Arguments arguments, Outputs& out) {
  const Tensor& grad = arguments[0].toTensor();
  const Tensor& input = arguments[1].toTensor();
  const Tensor& weight = arguments[2].toTensor();
  require_one_float_dtype({&grad, &input, &weight});
  const auto wanted = arguments.back().to<std::array<bool, 3>>();
  if (wanted[0]) out.declare_like(0, input, convolution_format(input, weight));
  if (wanted[1]) out.declare_like(1, weight, convolution_format(input, weight));
  if (wanted[2]) out.declare(2, {grad.size(1)}, {}, grad.scalar_type());
  call_aten(
      {"aten::convolution_backward", ""}, arguments, out,
      {.images = image_layout(input, weight, grad), .weight_argument = 2, .weight_output = 1});
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  register_forms(m, "convolution", convolution);
  register_forms(m, "convolution_backward", convolution_backward);
}

}  // namespace lockstep::ops
