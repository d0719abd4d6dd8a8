// Convolution in which each channel has a filter of its own. A vector runs along the channels, and
// a few pixels that have the same taps are worked on side by side.

#include "cpu/kernels/simd/sum.h"
#include "cpu/kernels/simd/tiles.h"
#include "cpu/kernels/simd/windows.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

constexpr size_t kSideBySide = 4;

// A share takes the same part of each region, which is about the same part of the batch. Their
// number decides the order of the weight's sums, and so must not depend on the threads.
int64_t share_count(const Geometry& shape) {
  return std::min<int64_t>(parts(shape.output_pixels(), 64), 64);
}

// Calls `visit` with a share's number, a pattern, and a span of a fixed number of its pixels.
template <class Visit>
void for_each_group(const FloatCall& call, const Geometry& shape, bool forward,
                    const Visit& visit) {
  const std::vector<Region> regions = find_regions(shape, forward);
  const int64_t shares = share_count(shape);
  const int64_t terms = shape.output_pixels() * shape.inputs * shape.taps;
  call.for_each(shares, call.task_count(terms / kTermsPerElement) > 1, [&](int64_t share) {
    for (const Region& region : regions) {
      const int64_t groups = parts(std::ssize(region.pixels), kSideBySide);
      for (int64_t group = groups * share / shares; group < groups * (share + 1) / shares;
           ++group) {
        const std::span<const Pixel> pixels = std::span(region.pixels).subspan(group * kSideBySide);
        if (pixels.size() >= kSideBySide) {
          visit(share, region.pattern, pixels.first<kSideBySide>());
          continue;
        }
        for (const Pixel& pixel : pixels)
          visit(share, region.pattern, std::span<const Pixel, 1>(&pixel, 1));
      }
    }
  });
}

// Where each pixel's `end` starts.
template <class Number, size_t kCount>
auto places(Number* image, int64_t channels, std::span<const Pixel, kCount> pixels,
            int64_t Pixel::* end) {
  std::array<Number*, kCount> found;
  for (size_t i = 0; i < kCount; ++i) found[i] = image + (pixels[i].*end * channels);
  return found;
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

graph::IntSpan window_of(const Array& weight) {
  return weight.dims.subspan(1, weight.dims.size() - 2);
}

}  // namespace

void depthwise(const FloatCall& call) {
  slide(call, {call, call.operands[0], window_of(call.operands[1]), call.results[0]}, true);
}

void depthwise_input_gradient(const FloatCall& call) {
  slide(call, {call, call.results[0], window_of(call.operands[1]), call.operands[0]}, false);
}

void depthwise_weight_gradient(const FloatCall& call) {
  const Geometry shape(call, call.operands[1], window_of(call.results[0]), call.operands[0]);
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
