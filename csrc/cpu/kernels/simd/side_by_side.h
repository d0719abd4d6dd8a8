// The walk over the pixels of a convolution whose vectors run along the channels. A few pixels that
// have the same taps are worked on side by side.
#pragma once

#include "cpu/kernels/simd/tiles.h"
#include "cpu/kernels/simd/windows.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

// A share takes the same part of each region, which is about the same part of the batch. Their
// number decides the order of the weight's sums, and so must not depend on the threads.
inline int64_t share_count(const Geometry& shape) {
  return std::min<int64_t>(parts(shape.output_pixels(), 64), 64);
}

// Calls `visit` with a pattern, and a span of a fixed number of its pixels.
template <class Visit>
void for_each_few(std::span<const Region> regions, int64_t share, int64_t shares,
                  const Visit& visit) {
  constexpr size_t kFew = 4;
  for (const Region& region : regions) {
    const int64_t count = parts(std::ssize(region.pixels), kFew);
    for (int64_t few = count * share / shares; few < count * (share + 1) / shares; ++few) {
      const std::span<const Pixel> pixels = std::span(region.pixels).subspan(few * kFew);
      if (pixels.size() >= kFew) {
        visit(region.pattern, pixels.first<kFew>());
        continue;
      }
      for (const Pixel& pixel : pixels) visit(region.pattern, std::span<const Pixel, 1>(&pixel, 1));
    }
  }
}

// Where each pixel's `end` starts.
template <class Number, size_t kCount>
auto places(Number* image, int64_t channels, std::span<const Pixel, kCount> pixels,
            int64_t Pixel::* end) {
  std::array<Number*, kCount> found;
  for (size_t i = 0; i < kCount; ++i) found[i] = image + (pixels[i].*end * channels);
  return found;
}

// Of a weight that has its taps between two other dims.
inline graph::IntSpan window_between(const Array& weight) {
  return weight.dims.subspan(1, weight.dims.size() - 2);
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
