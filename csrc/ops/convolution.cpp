// Convolution and pooling, which programs hand to ATen. Images travel channels-last, which oneDNN
// prefers, and the layout pass keeps them so from one call to the next.

#include <ATen/native/ConvUtils.h>
#include <ATen/ops/adaptive_max_pool2d_backward_meta.h>
#include <ATen/ops/adaptive_max_pool2d_meta.h>
#include <ATen/ops/avg_pool2d_backward_meta.h>
#include <ATen/ops/avg_pool2d_meta.h>
#include <ATen/ops/max_pool2d_with_indices_backward_meta.h>
#include <ATen/ops/max_pool2d_with_indices_meta.h>

#include "kernels/aten_call.h"
#include "ops/lowering.h"
#include "runtime/process.h"

namespace lockstep::ops {
namespace {

using kernels::Layout;

Ints channels_last_order(int64_t rank) {
  Ints order = graph::range(0, rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

// ATen converts a weight and its gradient to the images' format on every call. Where the weight is
// the larger, converting the images is cheaper.
Layout image_layout(const Tensor& input, const Tensor& weight, const Tensor& output) {
  const bool is_pointwise = weight.numel() == weight.size(0) * weight.size(1);
  return is_pointwise || weight.numel() < input.numel() + output.numel() ? Layout::kChannelsLast
                                                                         : Layout::kRowMajor;
}

struct Formats {
  Layout images = Layout::kChannelsLast;
  // A weight and its gradient stay row-major, like the parameter that they belong to.
  size_t weight_argument = SIZE_MAX;
  size_t weight_output = SIZE_MAX;
};

// Runs `op` on the call's arguments, and writes the declared outputs.
void call_aten(const c10::OperatorName& op, Arguments arguments, Outputs& out,
               Formats formats = {}) {
  require(runtime::device().target().is_host);
  const auto layout_of = [&](const Tensor& x, bool is_weight) {
    if (!x.defined()) return Layout::kAbsent;
    require(x.numel() > 0);
    return x.dim() == 4 && !is_weight ? formats.images : Layout::kRowMajor;
  };
  const auto order_of = [](const Tensor& x, Layout layout) {
    return layout == Layout::kChannelsLast ? channels_last_order(x.dim())
                                           : graph::range(0, x.dim());
  };

  Values operands;
  std::vector<Layout> operand_layouts;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].isTensor() || !arguments[i].toTensor().defined()) continue;
    const Tensor& x = arguments[i].toTensor();
    operand_layouts.push_back(layout_of(x, i == formats.weight_argument));
    operands.push_back(transpose(tensor::read(x), order_of(x, operand_layouts.back())));
  }
  std::vector<graph::Shape> shapes;
  std::vector<Layout> layouts;
  for (size_t i = 0; i < out.size(); ++i) {
    layouts.push_back(layout_of(out[i], i == formats.weight_output));
    if (out[i].defined()) {
      shapes.emplace_back(out.dtype(i), graph::pick(out[i].sizes(), order_of(out[i], layouts[i])));
    }
  }
  const Values results =
      custom_call(kernels::kAtenCall, std::move(operands), shapes,
                  kernels::encode_aten_call(op, arguments, operand_layouts, layouts));
  auto result = results.begin();
  for (size_t i = 0; i < out.size(); ++i) {
    if (!out[i].defined()) continue;
    out.put(i, transpose(*result++, graph::inverse_permutation(order_of(out[i], layouts[i]))));
  }
}

// The kernel runs later, so whatever it would reject must be declined now.
void require_one_float_dtype(std::initializer_list<const Tensor*> tensors) {
  const Tensor& first = **tensors.begin();
  require(first.is_floating_point());
  for (const Tensor* x : tensors) require(!x->defined() || x->dtype() == first.dtype());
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

template <class Meta>
void pooling(torch::Library& library, const char* name, const char* out_overload) {
  const c10::OperatorName op{std::string("aten::") + name, out_overload};
  register_forms(library, name, [op](Arguments arguments, Outputs& out) {
    const detail::Checked<Meta> checked(arguments, out);
    require_one_float_dtype({&arguments[0].toTensor()});
    call_aten(op, arguments, out);
  });
}

void require_images(const Tensor& input) {
  require_one_float_dtype({&input});
  require(input.dim() == 3 || input.dim() == 4);
}

void adaptive_avg_pool(Arguments arguments, Outputs& out) {
  const Tensor& input = arguments[0].toTensor();
  const Ints area = arguments[1].toIntVector();
  require_images(input);
  require(area.size() == 2 && std::ranges::min(area) > 0);
  const Ints sizes = graph::joined(input.sizes().slice(0, input.dim() - 2), area);
  out.declare(0, sizes,
              at::detail::empty_meta(sizes, at::kByte, input.suggest_memory_format()).strides(),
              input.scalar_type());
  call_aten({"aten::_adaptive_avg_pool2d", ""}, arguments, out);
}

void adaptive_avg_pool_backward(Arguments arguments, Outputs& out) {
  const Tensor& input = arguments[1].toTensor();
  require_images(input);
  out.declare_like(0, input, input.suggest_memory_format());
  call_aten({"aten::_adaptive_avg_pool2d_backward", ""}, arguments, out);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  using namespace at::meta;
  register_forms(m, "convolution", convolution);
  register_forms(m, "convolution_backward", convolution_backward);
  pooling<structured_max_pool2d_with_indices>(m, "max_pool2d_with_indices", "out");
  pooling<structured_max_pool2d_with_indices_backward>(m, "max_pool2d_with_indices_backward",
                                                       "grad_input");
  pooling<structured_avg_pool2d>(m, "avg_pool2d", "out");
  pooling<structured_avg_pool2d_backward>(m, "avg_pool2d_backward", "grad_input");
  pooling<structured_adaptive_max_pool2d>(m, "adaptive_max_pool2d", "out");
  pooling<structured_adaptive_max_pool2d_backward>(m, "adaptive_max_pool2d_backward", "grad_input");
  register_forms(m, "_adaptive_avg_pool2d", adaptive_avg_pool);
  register_forms(m, "_adaptive_avg_pool2d_backward", adaptive_avg_pool_backward);
}

}  // namespace lockstep::ops
