// How a depthwise convolution cuts a line into tiles. The pixels of a tile are evenly spaced, so
// that the source under a tap of one lies under the previous tap of the next, and is read once.
#pragma once

#include <deque>

#include "cpu/kernels/simd/windows.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

// Their sums and factors fill AVX2's registers.
inline constexpr int64_t kMostPixels = 8;
inline constexpr int64_t kMostTaps = 4;
inline constexpr int64_t kMostSources = kMostPixels + kMostTaps;

// Tap `m` of it joins pixel `i` of a tile to source `i + m`.
struct TapRun {
  int64_t first_tap;
  int64_t taps;
  // From the tile's `first_source`, or negative for padding.
  std::array<int64_t, kMostSources> sources;
};

// Places and steps count numbers from the start of a line, of the images or of the weight.
struct LineTile {
  int64_t first_target, first_source;
  int64_t pixels;
  // How many numbers it takes from each pixel on. Few channels, such as a picture's colours, fill a
  // vector with those of the next pixels.
  int64_t width;
  int64_t target_step, tap_step;
  const std::vector<TapRun>* runs;
};

class LineTiles {
 public:
  LineTiles(const Axis& axis, int64_t channels, bool forward);
  LineTiles(const LineTiles&) = delete;

  bool is_forward() const { return is_forward_; }
  // The tiles take a weight to have so many numbers for each tap, with its channels repeated.
  int64_t widest() const { return together_ * channels_; }
  std::span<const LineTile> all() const { return tiles_; }

 private:
  void cover(int64_t first, int64_t end, int64_t together);
  std::vector<TapRun> find_runs(int64_t origin, int64_t advance) const;
  // From one tap of a run to the next.
  int64_t taps_apart(int64_t advance) const {
    return advance % axis_.dilation == 0 ? advance / axis_.dilation : axis_.taps;
  }

  Axis axis_;
  int64_t channels_;
  bool is_forward_;
  int64_t together_;
  std::vector<LineTile> tiles_;
  std::deque<std::vector<TapRun>> runs_;
};

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
