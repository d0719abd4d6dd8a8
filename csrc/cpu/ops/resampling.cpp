// Interpolation and padding by Lockstep's kernel.

#include "cpu/ops/registry.h"

namespace lockstep::cpu {
namespace {

// A vector runs along them. The more taps, the slower the portable gathers are beside that.
int64_t fewest_channels(int64_t taps) {
  if (taps > 2) return 1;
  return taps == 2 ? 3 : 8;
}

Value resample(const Value& image, const Values& taps, graph::IntSpan sizes, bool is_transposed) {
  const int64_t channels = image.dims().back();
  if (!suits_kernels(image) || graph::product(sizes) == 0 ||
      channels < fewest_channels(taps.back().dim(0)))
    return {};
  Values operands{image.dtype() == DType::kBF16 ? image : to_math(image)};
  for (int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
    const Value& weights = taps[(2 * dim) + 1];
    require(weights.dim(1) == (is_transposed ? image.dim(dim + 1) : sizes[dim]), kShapes);
    operands.push_back(taps[2 * dim]);
    operands.push_back(convert(weights, DType::kF32));
  }
  const graph::Shape shape(operands.front().dtype(),
                           graph::joined(graph::joined(Ints{image.dim(0)}, sizes), Ints{channels}));
  const Values results =
      custom_call(kernels::kResample, std::move(operands), std::array{shape},
                  encoding::encode(kernels::ResamplingParameters{is_transposed}));
  return convert(results.front(), image.dtype());
}

}  // namespace

void specialise_resampling(KernelPlatform& platform) {
  platform.specialise(hooks::resample, resample);
}

}  // namespace lockstep::cpu
