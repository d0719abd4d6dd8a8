// Pooling: the usual kind of max pooling by Lockstep's kernel, and the rest by ATen's.

#include "cpu/ops/aten_lowering.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kFewestForKernel = 3;
// With fewer, other ways of pooling are faster row-major.
constexpr int64_t kFewestChannels = 8;
constexpr Layout kLayout = Layout::kChannelsLast;

// The window's size, its stride and its padding, which are an op's first options.
std::array<Ints, 3> window_in(Arguments options) {
  const Ints window = options[0].toIntVector();
  const Ints stride = options[1].toIntVector();
  return {window, stride.empty() ? window : stride, options[2].toIntVector()};
}

// Nothing, if the kernel does not serve those options.
optional<Ints> max_pool_parameters(const Tensor& input, Arguments options) {
  const auto [window, stride, padding] = window_in(options);
  const Ints dilation = options[3].toIntVector();
  if ((input.scalar_type() != at::kFloat && input.scalar_type() != at::kBFloat16) ||
      input.dim() != 4 || input.size(1) < kFewestForKernel ||
      input.size(2) * input.size(3) > INT32_MAX || std::ranges::max(dilation) > 1)
    return std::nullopt;
  return encoding::encode(kernels::PoolParameters{
      window.front(),
      window.back(),
      {{stride.back(), padding.back()}, {stride.front(), padding.front()}}});
}

bool max_pool(Arguments arguments, Outputs& out, bool is_backward) {
  const Arguments rest = arguments.subspan(is_backward ? 1 : 0);
  const optional<Ints> parameters = max_pool_parameters(rest[0].toTensor(), rest.subspan(1));
  if (!parameters || out.are_empty()) return false;
  const auto image = [&](const c10::IValue& x) {
    return to_layout(tensor::read(x.toTensor()), kLayout);
  };
  Values operands{image(arguments.front())};
  if (is_backward) {
    operands.push_back(image(arguments.back()));
    require(operands[1].dtype() == DType::kI64, kDType);
  }
  std::vector<graph::Shape> shapes;
  shapes.reserve(out.size());
  for (size_t i = 0; i < out.size(); ++i)
    shapes.emplace_back(out.dtype(i), to_layout(out[i].sizes(), kLayout));
  const Values results = custom_call(is_backward ? kernels::kMaxPoolBackward : kernels::kMaxPool,
                                     std::move(operands), shapes, *parameters);
  for (size_t i = 0; i < out.size(); ++i) out.put(i, from_layout(results[i], kLayout));
  return true;
}

// Windows that tile an image are dims of it, and need no kernel. A call of ATen's would disband the
// evaluator's threads.
bool average_tiles(Arguments arguments, Outputs& out, bool is_backward) {
  const Arguments rest = arguments.subspan(is_backward ? 1 : 0);
  const Tensor& image = rest[0].toTensor();
  const auto [window, stride, padding] = window_in(rest.subspan(1));
  const auto [height, width] = std::pair(window.front(), window.back());
  if (image.dim() != 4 || !image.is_floating_point() || image.numel() == 0 ||
      stride.front() != height || stride.back() != width || std::ranges::max(padding) > 0 ||
      !rest.back().isNone() || image.size(2) % height != 0 || image.size(3) % width != 0 ||
      image.size(1) < kFewestChannels)
    return false;
  const Ints tiles{image.size(0), image.size(2) / height, height, image.size(3) / width,
                   width,         image.size(1)};
  const Value x = to_math(to_layout(tensor::read(arguments[0].toTensor()), kLayout));
  const Value count = constant(x.dtype(), static_cast<double>(height * width));
  const Value result = is_backward ? reshape(broadcast_in_dims(x / count, tiles, Ints{0, 1, 3, 5}),
                                             to_layout(image.sizes(), kLayout))
                                   : sum(reshape(x, tiles), Ints{2, 4}) / count;
  out.put(0, from_layout(result, kLayout));
  return true;
}

bool pooling(const c10::OperatorName& op, Arguments arguments, Outputs& out, int64_t rank) {
  if (op.name.starts_with("aten::max_pool2d") &&
      max_pool(arguments, out, op.name.ends_with("backward")))
    return true;
  if (op.name.starts_with("aten::avg_pool2d") &&
      average_tiles(arguments, out, op.name.ends_with("backward")))
    return true;
  // Only the kernels of two-dimensional pooling have a channels-last form, or all take 16 bits.
  const bool is_channels_last = rank == 2 && out[0].size(-3) >= kFewestChannels;
  call_aten(op, arguments, out,
            {.images = is_channels_last ? kLayout : Layout::kRowMajor, .is_wide = rank != 2});
  return true;
}

}  // namespace

void specialise_pooling(KernelPlatform& platform) { platform.specialise(hooks::pooling, pooling); }

}  // namespace lockstep::cpu
