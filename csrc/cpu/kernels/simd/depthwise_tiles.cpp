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
}

// Backward, only pixels that are a stride apart have the same taps. Both ways, `origin` is the
// first place under a tile's taps and `advance` leads to that of its next pixel. Backward these
// count along the outputs spread out by the stride.
void LineTiles::cover(int64_t first, int64_t end, int64_t together) {
  if (first == end) return;
  const int64_t phases = is_forward_ ? 1 : axis_.stride;
  const int64_t spacing = phases * together;
  const int64_t advance = is_forward_ ? spacing * axis_.stride : spacing;
  const int64_t reach = (axis_.taps - 1) * axis_.dilation;
  const int64_t tap_step = (is_forward_ ? 1 : -1) * taps_apart(advance) * widest();
  const int64_t length = even_block(parts(end - first, spacing), kMostPixels) * spacing;
  // Tiles that meet no padding share their runs.
  std::vector<const std::vector<TapRun>*> inner(phases);
  for (; first < end; first += length) {
    const int64_t stop = std::min(first + length, end);
    for (int64_t start = first; start < std::min(first + phases, stop); ++start) {
      const int64_t origin =
          is_forward_ ? (start * axis_.stride) - axis_.padding : start + axis_.padding - reach;
      const bool is_inner = origin >= 0 && origin + reach + ((kMostPixels - 1) * advance) <
                                               axis_.sources(is_forward_) * phases;
      const std::vector<TapRun>* runs = is_inner ? inner[start - first] : nullptr;
      if (runs == nullptr) runs = &runs_.emplace_back(find_runs(origin, advance));
      if (is_inner) inner[start - first] = runs;
      tiles_.push_back({start * channels_, origin / phases * channels_,
                        parts(stop - start, spacing), together * channels_, spacing * channels_,
                        tap_step, runs});
    }
  }
}

// Here the taps are counted in the order of their sources, which backward is from the last.
std::vector<TapRun> LineTiles::find_runs(int64_t origin, int64_t advance) const {
  const int64_t taps = axis_.taps;
  const int64_t spread = is_forward_ ? 1 : axis_.stride;
  const int64_t apart = taps_apart(advance);
  std::vector<TapRun> runs;
  for (int64_t start = 0; start < std::min(apart, taps); ++start) {
    if ((origin + (start * axis_.dilation)) % spread != 0) continue;
    const int64_t longest = even_block(parts(taps - start, apart), kMostTaps);
    for (int64_t tap = start; tap < taps; tap += longest * apart) {
      TapRun run{(is_forward_ ? tap : taps - 1 - tap) * widest(),
                 std::min(longest, parts(taps - tap, apart))};
      int64_t at = (origin + (tap * axis_.dilation)) / spread;
      for (int64_t& source : run.sources) {
        const bool is_there = at >= 0 && at < axis_.sources(is_forward_);
        source = is_there ? (at - (origin / spread)) * channels_ : -1;
        at += advance / spread;
      }
      if (std::ranges::max(run.sources) >= 0) runs.push_back(run);
    }
  }
  return runs;
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
