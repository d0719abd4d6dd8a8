#include "cpu/kernels/simd/depthwise_tiles.h"

#include "cpu/kernels/simd/tiles.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

LineTiles::LineTiles(const Axis& axis, int64_t channels, bool forward)
    : axis_(axis),
      channels_(channels),
      is_forward_(forward),
      together_(axis.stride == 1 ? std::max<int64_t>(kLanes / channels, 1) : 1) {
  const int64_t targets = axis.targets(forward);
  if (together_ == 1) {
    cover(0, targets, 1);
  } else {
    // Only pixels that have all their taps can share a vector.
    const int64_t reach = (axis.taps - 1) * axis.dilation;
    const int64_t before = forward ? axis.padding : reach - axis.padding;
    const int64_t first = std::clamp<int64_t>(before, 0, targets);
    const int64_t inner =
        std::clamp(axis.sources(forward) + before - reach, first, targets) - first;
    const int64_t end = first + (inner / together_ * together_);
    cover(0, first, 1);
    cover(first, end, together_);
    cover(end, targets, 1);
  }
  for (size_t i = 0, begin = 0; i < tiles_.size(); begin = ends_[i++])
    tiles_[i].runs = std::span(runs_).subspan(begin, ends_[i] - begin);
}

// Backward, only pixels that are a stride apart have the same taps.
void LineTiles::cover(int64_t first, int64_t end, int64_t together) {
  if (first == end) return;
  const int64_t phases = is_forward_ ? 1 : axis_.stride;
  const int64_t spacing = phases * together;
  const int64_t length = even_block(parts(end - first, spacing), kMostPixels) * spacing;
  for (; first < end; first += length) {
    const int64_t stop = std::min(first + length, end);
    for (int64_t start = first; start < std::min(first + phases, stop); ++start)
      add_tile(start, parts(stop - start, spacing), spacing, together);
  }
}

// Here the taps are counted in the order of their sources, which backward is from the last.
void LineTiles::add_tile(int64_t first, int64_t pixels, int64_t spacing, int64_t together) {
  const auto [input, output, taps, stride, padding, dilation] = axis_;
  const int64_t sources = axis_.sources(is_forward_);
  // Along the input, where backward only every so many places have a source.
  const int64_t unit = is_forward_ ? 1 : stride;
  const int64_t advance = is_forward_ ? spacing * stride : spacing;
  const int64_t origin =
      is_forward_ ? (first * stride) - padding : first + padding - ((taps - 1) * dilation);
  const int64_t apart = advance % dilation == 0 ? advance / dilation : taps;
  const int64_t step = advance / unit;
  for (int64_t start = 0; start < std::min(apart, taps); ++start) {
    if ((origin + (start * dilation)) % unit != 0) continue;
    const int64_t longest = even_block(parts(taps - start, apart), kMostTaps);
    for (int64_t tap = start; tap < taps; tap += longest * apart) {
      TapRun& run = runs_.emplace_back(TapRun{(is_forward_ ? tap : taps - 1 - tap) * widest(),
                                              std::min(longest, parts(taps - tap, apart))});
      int64_t at = (origin + (tap * dilation)) / unit;
      for (int64_t& source : run.sources) {
        source = at < sources ? at * channels_ : -1;
        at += step;
      }
    }
  }
  tiles_.push_back({first * channels_, pixels, together * channels_, spacing * channels_,
                    (is_forward_ ? apart : -apart) * widest()});
  ends_.push_back(runs_.size());
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
