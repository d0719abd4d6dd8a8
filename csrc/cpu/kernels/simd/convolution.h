// What the ways of computing a dense convolution share.
#pragma once

#include "cpu/kernels/simd/tiles.h"
#include "cpu/kernels/simd/windows.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

// A weight of [output, input, tap], from some pair of channels on. It leads from sources to
// targets: from inputs to outputs if it is used forward, and else the other way.
struct Weight {
  Weight from(int64_t source, int64_t target) const {
    const auto [output, input] = is_forward ? std::pair(target, source) : std::pair(source, target);
    return {data + (output * stride) + (input * taps), stride, taps, is_forward};
  }
  Lookahead lookahead(int64_t sources, int64_t targets) const {
    return is_forward ? Lookahead(data, stride, targets, sources * taps)
                      : Lookahead(data, stride, sources, targets * taps);
  }
  // The panels get that many sources for each tap in turn, and have a column for each target.
  void pack(const Panels& panels, int64_t sources) const;

  const float* data;
  // From one output to the next.
  int64_t stride;
  int64_t taps;
  bool is_forward;
};

// A block of the weight's gradient, with a matrix of sums for each tap. Pixels are numbered through
// the whole batch.
struct WeightBlock {
  float* of_tap(int64_t tap) const { return sums + (tap * rows * columns); }

  const float* grad;
  const float* input;
  int64_t rows;
  int64_t columns;
  float* sums;
};

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
