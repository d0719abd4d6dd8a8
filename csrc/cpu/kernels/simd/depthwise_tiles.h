// How a depthwise convolution cuts a line into tiles. The pixels of a tile are evenly spaced, so
// that the source under a tap of one lies under the previous tap of the next, and is read once.
#pragma once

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
  // Negative for padding.
  std::array<int64_t, kMostSources> sources;
};

// Places and steps count numbers from the start of a line, of the images or of the weight.
struct LineTile {
  int64_t first_target;
  int64_t pixels;
  // How many numbers it takes from each pixel on. Few channels, such as a picture's colours, fill a
  // vector with those of the next pixels.
  int64_t width;
  int64_t target_step, tap_step;
  std::span<const TapRun> runs;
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
  void add_tile(int64_t first, int64_t pixels, int64_t spacing, int64_t together);

  Axis axis_;
  int64_t channels_;
  bool is_forward_;
  int64_t together_;
  std::vector<LineTile> tiles_;
  std::vector<TapRun> runs_;
  // Where each tile's runs end.
  std::vector<size_t> ends_;
};

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
