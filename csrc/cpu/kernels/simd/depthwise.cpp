// Convolution in which each channel has a filter of its own.

#include "cpu/kernels/simd/side_by_side.h"
#include "cpu/kernels/simd/sum.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// Calls `visit` with a share's number, a pattern, and a span of a fixed number of its pixels.
template <class Visit>
void for_each_group(const FloatCall& call, const Geometry& shape, bool forward,
                    const Visit& visit) {
  const std::vector<Region> regions = find_regions(shape, forward);
  const int64_t shares = share_count(shape);
  const int64_t terms = shape.output_pixels() * shape.inputs * shape.taps;
  call.for_each(shares, call.task_count(terms / kTermsPerElement) > 1, [&](int64_t share) {
    for_each_few(regions, share, shares,
                 [&](const Pattern& pattern, auto pixels) { visit(share, pattern, pixels); });
  });
}

void slide(const FloatCall& call, const Geometry& shape, bool forward) {
  for_each_group(call, shape, forward, [&](int64_t /*share*/, const Pattern& pattern, auto pixels) {
    const int64_t channels = shape.inputs;
    const float* const weight = call.in(1);
    const auto sources = places(call.in(0), channels, pixels, &Pixel::source);
    const auto targets = places(call.out(0), channels, pixels, &Pixel::target);
    along(channels, [&](auto part) {
      std::array<Vector, targets.size()> sums{};
      for (const auto& [tap, offset] : pattern) {
        const Vector factor = part.get(weight + (tap * channels));
        for (size_t i = 0; i < sums.size(); ++i)
          sums[i] += factor * part.get(sources[i] + (offset * channels));
      }
      for (size_t i = 0; i < sums.size(); ++i) part.put(targets[i], sums[i]);
    });
  });
}

}  // namespace

void depthwise(const FloatCall& call) {
  slide(call, {call, call.operands[0], window_between(call.operands[1]), call.results[0]}, true);
}

void depthwise_input_gradient(const FloatCall& call) {
  slide(call, {call, call.results[0], window_between(call.operands[1]), call.operands[0]}, false);
}

void depthwise_weight_gradient(const FloatCall& call) {
  const Geometry shape(call, call.operands[1], window_between(call.results[0]), call.operands[0]);
  const int64_t size = call.results[0].size();
  std::vector<float> shares(share_count(shape) * size);
  for_each_group(call, shape, true, [&](int64_t share, const Pattern& pattern, auto pixels) {
    const int64_t channels = shape.inputs;
    float* const sums = &shares[share * size];
    const auto sources = places(call.in(1), channels, pixels, &Pixel::source);
    const auto targets = places(call.in(0), channels, pixels, &Pixel::target);
    along(channels, [&](auto part) {
      std::array<Vector, targets.size()> grads;
      for (size_t i = 0; i < grads.size(); ++i) grads[i] = part.get(targets[i]);
      for (const auto& [tap, offset] : pattern) {
        Vector sum = grads[0] * part.get(sources[0] + (offset * channels));
        for (size_t i = 1; i < grads.size(); ++i)
          sum += grads[i] * part.get(sources[i] + (offset * channels));
        part.put(sums + (tap * channels), part.get(sums + (tap * channels)) + sum);
      }
    });
  });
  add_up(shares, {call.out(0), static_cast<size_t>(size)});
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
