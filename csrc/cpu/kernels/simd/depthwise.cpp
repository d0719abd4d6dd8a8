// Convolution in which each channel has a filter of its own.

#include "cpu/kernels/simd/side_by_side.h"
#include "cpu/kernels/simd/sum.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// Calls `visit` with a share's number, a pattern, and a span of a fixed number of its pixels.
template <class Visit>
void for_each_group(const FloatCall& call, const Geometry& shape, std::span<const Region> regions,
                    const Visit& visit) {
  const int64_t shares = share_count(shape);
  const int64_t terms = shape.output_pixels() * shape.inputs * shape.taps;
  call.for_each(shares, call.task_count(terms / kTermsPerElement) > 1, [&](int64_t share) {
    for_each_few(regions, share, shares,
                 [&](const Pattern& pattern, auto pixels) { visit(share, pattern, pixels); });
  });
}

// Takes each `count` pixels that lie side by side in both images out of the regions, and returns
// the first of each.
std::vector<Region> take_neighbours(std::span<Region> regions, int64_t count) {
  std::vector<Region> taken;
  for (auto& [pattern, pixels] : regions) {
    std::vector<Pixel>& firsts = taken.emplace_back(Region{pattern, {}}).pixels;
    std::vector<Pixel> rest;
    int64_t run = 0;
    for (const Pixel& pixel : pixels) {
      const bool follows = run > 0 && pixel.target == rest.back().target + 1 &&
                           pixel.source == rest.back().source + 1;
      run = follows ? run + 1 : 1;
      rest.push_back(pixel);
      if (run < count) continue;
      firsts.push_back(rest[rest.size() - count]);
      rest.resize(rest.size() - count);
      run = 0;
    }
    pixels = std::move(rest);
  }
  return taken;
}

// Calls `visit` with some regions, and how many numbers to take from each of their pixels on. Few
// channels, such as a picture's colours, fill a vector with those of the next pixels.
template <class Visit>
void for_each_width(const Geometry& shape, bool forward, const Visit& visit) {
  std::vector<Region> regions = find_regions(shape, forward);
  if (const int64_t count = kLanes / shape.inputs; count > 1 && shape.x.stride == 1)
    visit(take_neighbours(regions, count), count * shape.inputs);
  visit(regions, shape.inputs);
}

void slide(const FloatCall& call, const Geometry& shape, bool forward) {
  const int64_t channels = shape.inputs;
  for_each_width(shape, forward, [&](const std::vector<Region>& regions, int64_t width) {
    std::vector<float> repeated(width > channels ? shape.taps * width : 0);
    for (int64_t i = 0; i < std::ssize(repeated); ++i)
      repeated[i] = call.in(1)[(i / width * channels) + (i % channels)];
    const float* const weight = repeated.empty() ? call.in(1) : repeated.data();
    for_each_group(
        call, shape, regions,
        [&, channels, width, weight](int64_t /*share*/, const Pattern& pattern, auto pixels) {
          const auto sources = places(call.in(0), channels, pixels, &Pixel::source);
          const auto targets = places(call.out(0), channels, pixels, &Pixel::target);
          along(width, [&](auto part) {
            std::array<Vector, targets.size()> sums{};
            for (const auto& [tap, offset] : pattern) {
              const Vector factor = part.get(weight + (tap * width));
              for (size_t i = 0; i < sums.size(); ++i)
                sums[i] += factor * part.get(sources[i] + (offset * channels));
            }
            for (size_t i = 0; i < sums.size(); ++i) part.put(targets[i], sums[i]);
          });
        });
  });
}

// For each tap, the sums of `width` numbers from each pixel on.
std::vector<float> sum_products(const FloatCall& call, const Geometry& shape,
                                std::span<const Region> regions, int64_t width) {
  std::vector<float> total(shape.taps * width);
  std::vector<float> shares(share_count(shape) * total.size());
  for_each_group(call, shape, regions,
                 [&, width](int64_t share, const Pattern& pattern, auto pixels) {
                   const int64_t channels = shape.inputs;
                   float* const sums = &shares[share * total.size()];
                   const auto sources = places(call.in(1), channels, pixels, &Pixel::source);
                   const auto targets = places(call.in(0), channels, pixels, &Pixel::target);
                   along(width, [&](auto part) {
                     std::array<Vector, targets.size()> grads;
                     for (size_t i = 0; i < grads.size(); ++i) grads[i] = part.get(targets[i]);
                     for (const auto& [tap, offset] : pattern) {
                       Vector sum = grads[0] * part.get(sources[0] + (offset * channels));
                       for (size_t i = 1; i < grads.size(); ++i)
                         sum += grads[i] * part.get(sources[i] + (offset * channels));
                       part.put(sums + (tap * width), part.get(sums + (tap * width)) + sum);
                     }
                   });
                 });
  add_up(shares, total);
  return total;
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
  const int64_t channels = shape.inputs;
  std::fill_n(call.out(0), call.results[0].size(), 0);
  for_each_width(shape, true, [&](const std::vector<Region>& regions, int64_t width) {
    const std::vector<float> sums = sum_products(call, shape, regions, width);
    for (int64_t first = 0; first < std::ssize(sums); first += channels) {
      float* const of_tap = call.out(0) + (first / width * channels);
      std::transform(of_tap, of_tap + channels, &sums[first], of_tap, std::plus<>());
    }
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
