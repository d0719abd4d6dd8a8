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

// A call that computes outputs from inputs if it goes forward, and else their gradients the other
// way.
struct Slide {
  Slide(const FloatCall& call, bool forward)
      : shape(call, forward ? call.operands[0] : call.results[0], call.operands[1].dims.subspan(2),
              forward ? call.results[0] : call.operands[0]),
        weight{call.in(1), shape.inputs * shape.taps, shape.taps, forward},
        sources(call.operands[0].dims.back()),
        targets(call.results[0].dims.back()) {}

  Geometry shape;
  Weight weight;
  int64_t sources, targets;
};

// Cuts a call's targets into tasks, and those into tiles of pixels that have the same taps.
class Slider {
 public:
  // A share of the pixels, in some of the channels.
  struct Task {
    int64_t share, column, columns;
  };

  // In floats, so as to stay in the L2 cache.
  static constexpr int64_t kPanelsSize = 72 << 10;
  static constexpr int64_t kMostColumns = 256;
  static int64_t most_columns(const Geometry& shape) {
    return kMostColumns / (shape.taps == 1 ? 1 : 2);
  }

  // No task has more columns than `width`.
  Slider(const FloatCall& call, const Geometry& shape, bool forward, int64_t width);

  template <class Visit>
  void for_each_task(const Visit& visit) const {
    call_.for_each(across_ * down_, threads_ > 1, [&](int64_t task) {
      const int64_t column = task % across_ * width_;
      visit(Task{task / across_, column, std::min(width_, call_.results[0].dims.back() - column)});
    });
  }

  // Calls `visit` with a tile's left rows, its pixels, and its runs over panels that have `count`
  // rows for each tap. The source's pixels are `stride` apart.
  template <class Visit>
  void for_each_tile(const Task& task, const float* source, int64_t stride, int64_t count,
                     const Visit& visit) const {
    for (const Region& region : regions_) {
      std::vector<Run> runs;
      for (const auto& [tap, offset] : region.pattern)
        append(runs, {offset * stride, tap * count, count}, 1);
      const int64_t size = std::ssize(region.pixels);
      const int64_t tiles = parts(size, kTileRows);
      for (int64_t tile = tiles * task.share / down_; tile < tiles * (task.share + 1) / down_;
           ++tile) {
        const Pixel* const pixels = &region.pixels[tile * kTileRows];
        Rows rows{.count = std::min(kTileRows, size - (tile * kTileRows))};
        for (int64_t i = 0; i < rows.count; ++i)
          rows.left[i] = source + (pixels[i].source * stride);
        visit(rows, pixels, runs);
      }
    }
  }

  // About how many turns those tiles have.
  int64_t turns_in(const Task& task, int64_t count) const {
    int64_t turns = 0;
    for (const Region& region : regions_)
      turns += LOCKSTEP_ISA::turns_in(std::ssize(region.pixels), std::ssize(region.pattern) * count,
                                      task.columns);
    return turns / down_;
  }

 private:
  const FloatCall& call_;
  std::vector<Region> regions_;
  int64_t threads_, width_, across_, down_;
};

// Gives the call's result, a matrix of those dims, as the product of its two operands. Products
// have ways of their own for few rows, as after a global pooling.
void multiply_operands(const FloatCall& call, const graph::Ints& dims, const MatmulParameters& how);

// Takes the operands of kConvolutionWeightGradient.
void weight_gradient(const FloatCall& call, Packing packing);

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
