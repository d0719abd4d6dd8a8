// Convolution: by Lockstep's kernel where that applies, and otherwise by ATen's. Both take images
// channels-last, and the layout pass keeps them so from one call to the next.

#include <ATen/Version.h>

#include "cpu/ops/aten_lowering.h"
#include "cpu/ops/patches.h"
#include "cpu/ops/patterns.h"

namespace lockstep::cpu {
namespace {

using graph::Unknown;

// For each unknown.
using Kernels = std::array<const char*, 3>;
constexpr Kernels kDense{kernels::kConvolution, kernels::kConvolutionInputGradient,
                         kernels::kConvolutionWeightGradient};
constexpr Kernels kDenseInBFloat16{kernels::kConvolutionBFloat16,
                                   kernels::kConvolutionInputGradientBFloat16,
                                   kernels::kConvolutionWeightGradientBFloat16};
constexpr Kernels kDepthwise{kernels::kDepthwise, kernels::kDepthwiseInputGradient,
                             kernels::kDepthwiseWeightGradient};
constexpr Kernels kNarrowGroups{kernels::kNarrowGroups, kernels::kNarrowGroupsInputGradient,
                                kernels::kNarrowGroupsWeightGradient};
constexpr Kernels kWideGroups{kernels::kWideGroups, kernels::kWideGroupsInputGradient,
                              kernels::kWideGroupsWeightGradient};

// Those in float32 for a weight of these dims, or null.
const Kernels* kernels_for(DType dtype, graph::IntSpan weight, const graph::Window& window) {
  if (math_type(dtype) != DType::kF32) return nullptr;
  // One filter on one channel is depthwise too, and faster so where it moves by single pixels.
  if (window.groups == 1)
    return weight[0] * weight[1] == 1 && window.stride.back() == 1 ? &kDepthwise : &kDense;
  const int64_t width = weight[1];
  if (weight[0] == window.groups * width) {
    if (width == 1) return &kDepthwise;
    if (kernels::has_narrow_groups(at::get_cpu_capability(), width)) return &kNarrowGroups;
  }
  // ATen is faster where groups or their windows are smaller, and has bfloat16's own instructions.
  constexpr int64_t kFewestOutputs = 12;
  const bool is_wide = width > kernels::lanes_of(at::get_cpu_capability()) ||
                       (width >= 16 && graph::product(weight.subspan(2)) > 9);
  if (!is_wide || weight[0] < kFewestOutputs * window.groups) return nullptr;
  return dtype == DType::kBF16 && has_bfloat16_products() ? nullptr : &kWideGroups;
}

// The operands are the first, the second and perhaps a bias.
Value call(const Kernels& kernel, Unknown unknown, Values operands, const graph::Window& window,
           graph::IntSpan dims) {
  const bool is_weight = unknown == Unknown::kWeight;
  const auto order = [&](bool of_weight) {
    const int64_t rank = std::ssize(dims);
    if (!of_weight) return channels_last_order(rank);
    const bool has_outputs_last = &kernel == &kDepthwise || &kernel == &kNarrowGroups;
    return has_outputs_last ? graph::joined(graph::range(1, rank), Ints{0}) : graph::range(0, rank);
  };
  operands[0] = transpose(operands[0], order(false));
  operands[1] = transpose(operands[1], order(!is_weight));
  const auto steps = [&](size_t from_end) -> kernels::ConvolutionParameters::Steps {
    if (from_end > window.stride.size()) return {};
    const size_t dim = window.stride.size() - from_end;
    return {window.stride[dim], window.padding[dim], window.dilation[dim]};
  };
  const kernels::ConvolutionParameters parameters{steps(1), steps(2), steps(3)};
  const graph::Shape shape(is_weight ? DType::kF32 : operands[0].dtype(),
                           graph::pick(dims, order(is_weight)));
  const Values results =
      graph::custom_call(kernel.at(static_cast<size_t>(unknown)), std::move(operands), {&shape, 1},
                         encoding::encode(parameters));
  return transpose(results.front(), graph::inverse_permutation(order(is_weight)));
}

Value convolve_by_kernel(Unknown unknown, const Value& first, const Value& second,
                         const graph::Window& window, graph::IntSpan dims) {
  const Kernels* const found =
      kernels_for(first.dtype(), unknown == Unknown::kWeight ? dims : second.dims(), window);
  if (found == nullptr) return {};
  if (Value by_patches = convolve_patches(unknown, first, second, window, dims, convolve_by_kernel))
    return by_patches;
  return call(*found, unknown, {to_math(first), to_math(second)}, window, dims);
}

Value convolve_in_bfloat16(Unknown unknown, const Value& first, const Value& second,
                           const graph::Window& window, graph::IntSpan dims, const Value& bias) {
  if (first.dtype() != DType::kBF16 || !has_bfloat16_products() || window.groups > 1) return {};
  if (unknown == Unknown::kWeight)
    return call(kDenseInBFloat16, unknown, {first, second}, window, dims);
  if (first.dim(1) % 2 != 0) return {};
  const Value wide = before_narrowing(second);
  Values operands{first, wide ? wide : to_math(second)};
  if (bias) operands.push_back(to_math(bias));
  return call(kDenseInBFloat16, unknown, std::move(operands), window, dims);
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
  if (kernels_for(dtype, weight.sizes(), window) == nullptr) return true;
  const bool has_few_channels = weight.size(1) < 16;
  return dtype == DType::kBF16 && window.groups == 1 && has_matrix_unit() &&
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
  platform.specialise(hooks::narrow_convolve, convolve_in_bfloat16);
  platform.specialise(hooks::convolution, convolution);
  platform.specialise(hooks::convolution_backward, convolution_backward);
}

}  // namespace lockstep::cpu
