// The sums of batch norm and group norm. They take images channels-last, as convolutions give them.

#include "ops/channels.h"

#include "cpu/ops/aten_lowering.h"
#include "cpu/ops/patterns.h"

namespace lockstep::cpu {
namespace {

// `images` are shaped like the input, and `more` like a statistic.
Values call(const char* kernel, const Channels& channels, Values images, const Values& more = {}) {
  constexpr int64_t kFewest = 8;
  const Value& x = channels.x();
  if (!suits_kernels(x) || x.dim(1) < kFewest || channels.count() < kFewest) return {};
  Values narrow = images;
  std::ranges::transform(images, narrow.begin(), before_widening);
  if (std::ranges::all_of(narrow, &Value::operator bool)) images = std::move(narrow);
  for (Value& image : images) image = to_layout(image, Layout::kChannelsLast);
  images.insert(images.end(), more.begin(), more.end());
  const graph::Shape statistic(DType::kF32, channels.dims());
  return custom_call(kernel, std::move(images), std::array{statistic, statistic});
}

Values moments(const Channels& channels) {
  return call(kernels::kChannelMoments, channels, {channels.x()});
}

Values gradient_sums(const Channels& channels, const Value& grad, const Value& centre) {
  return call(kernels::kChannelGradientSums, channels, {grad, channels.x()}, {centre});
}

}  // namespace

void specialise_channels(KernelPlatform& platform) {
  platform.specialise(hooks::channel_moments, moments);
  platform.specialise(hooks::channel_gradient_sums, gradient_sums);
}

}  // namespace lockstep::cpu
