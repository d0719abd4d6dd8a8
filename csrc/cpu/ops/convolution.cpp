// Convolution: by Lockstep's kernel where that applies, and otherwise by ATen's. Both take images
// channels-last, and the layout pass keeps them so from one call to the next.

#include "cpu/ops/aten_lowering.h"

namespace lockstep::cpu {
namespace {

using graph::Unknown;

// Of a weight's dims.
bool is_depthwise(graph::IntSpan weight, const graph::Window& window) {
  return window.groups > 1 && weight[0] == window.groups && weight[1] == 1;
}

bool has_kernel(DType dtype, graph::IntSpan weight, const graph::Window& window) {
  return math_type(dtype) == DType::kF32 && weight.size() <= 4 &&
         (window.groups == 1 || is_depthwise(weight, window));
}

Value convolve_by_kernel(Unknown unknown, const Value& first, const Value& second,
                         const graph::Window& window, graph::IntSpan dims) {
  const bool is_weight = unknown == Unknown::kWeight;
  if (!has_kernel(first.dtype(), is_weight ? dims : second.dims(), window)) return {};
  const bool is_dense = window.groups == 1;
  const auto planar = [](graph::IntSpan given) {
    return Ints{given[0], given[1], given.size() == 3 ? 1 : given[2], given.back()};
  };
  const auto order = [&](bool of_weight) {
    if (!of_weight) return channels_last_order(4);
    return is_dense ? graph::range(0, 4) : Ints{1, 2, 3, 0};
  };
  const auto operand = [&](const Value& x, bool of_weight) {
    return transpose(reshape(x, planar(x.dims())), order(of_weight));
  };
  // A convolution in one dim runs along x.
  const auto y_of = [](const Ints& numbers, int64_t neutral) {
    return numbers.size() == 1 ? neutral : numbers.front();
  };
  const kernels::ConvolutionParameters parameters{y_of(window.stride, 1),   window.stride.back(),
                                                  y_of(window.padding, 0),  window.padding.back(),
                                                  y_of(window.dilation, 1), window.dilation.back()};
  constexpr std::array kDepthwise{kernels::kDepthwise, kernels::kDepthwiseInputGradient,
                                  kernels::kDepthwiseWeightGradient};
  constexpr std::array kDense{kernels::kConvolution, kernels::kConvolutionInputGradient,
                              kernels::kConvolutionWeightGradient};
  const graph::Shape shape(DType::kF32, graph::pick(planar(dims), order(is_weight)));
  const Values results =
      graph::custom_call((is_dense ? kDense : kDepthwise).at(static_cast<size_t>(unknown)),
                         {operand(first, false), operand(second, !is_weight)}, {&shape, 1},
                         encoding::encode(parameters));
  return reshape(transpose(results.front(), graph::inverse_permutation(order(is_weight))), dims);
}

bool is_pointwise(const Tensor& weight) {
  return weight.numel() == weight.size(0) * weight.size(1);
}

// ATen converts a weight and its gradient to the images' format on every call. Where the weight is
// the larger, converting the images is cheaper.
Layout image_layout(const Tensor& input, const Tensor& weight, const Tensor& output) {
  return is_pointwise(weight) || weight.numel() < input.numel() + output.numel()
             ? Layout::kChannelsLast
             : Layout::kRowMajor;
}

// In bfloat16, oneDNN gives wrong numbers or corrupts the heap in three cases, and so does eager:
//   a strided pointwise convolution of few channels,
//   the gradient of a weight if the image is tiny,
//   and that of a dilated one if the image is channels-last.
bool needs_aten(const Tensor& weight, const graph::Window& window) {
  const DType dtype = tensor::dtype_of(weight);
  if (!has_kernel(dtype, weight.sizes(), window)) return true;
  const bool has_few_channels = weight.size(1) < 16;
  return dtype == DType::kBF16 && window.groups == 1 && has_bfloat16_products() &&
         !(is_pointwise(weight) && has_few_channels);
}

// Whether a side is shorter than the stride, or that of a volume shorter than the window.
bool is_tiny(const Tensor& source, const Tensor& weight, const graph::Window& window) {
  for (int64_t dim = 2; dim < source.dim(); ++dim) {
    const int64_t reach = ((weight.size(dim) - 1) * window.dilation[dim - 2]) + 1;
    if (source.size(dim) < std::max(window.stride[dim - 2], source.dim() == 5 ? reach : 1))
      return true;
  }
  return false;
}

bool convolution(Arguments arguments, Outputs& out, const graph::Window& window) {
  const Tensor& input = arguments[0].toTensor();
  if (!needs_aten(arguments[1].toTensor(), window)) return false;
  call_aten({"aten::convolution", ""}, arguments, out,
            {.images = image_layout(input, arguments[1].toTensor(), out[0]), .weight_argument = 1});
  return true;
}

bool convolution_backward(Arguments arguments, Outputs& out, const graph::Window& window) {
  const Tensor& grad = arguments[0].toTensor();
  const Tensor& input = arguments[1].toTensor();
  const Tensor& weight = arguments[2].toTensor();
  if (!needs_aten(weight, window)) return false;
  Formats formats{
      .images = image_layout(input, weight, grad), .weight_argument = 2, .weight_output = 1};
  if (weight.scalar_type() == at::kBFloat16) {
    const bool is_transposed = arguments[7].toBool();
    formats.is_wide = is_tiny(is_transposed ? grad : input, weight, window);
    if (std::ranges::max(window.dilation) > 1) formats.images = Layout::kRowMajor;
  }
  call_aten({"aten::convolution_backward", ""}, arguments, out, formats);
  return true;
}

}  // namespace

void specialise_convolution(KernelPlatform& platform) {
  platform.specialise(hooks::convolve, convolve_by_kernel);
  if (platform.settings().partitions) return;  // ATen would get the whole batch on every device.
  platform.specialise(hooks::convolution, convolution);
  platform.specialise(hooks::convolution_backward, convolution_backward);
}

}  // namespace lockstep::cpu
