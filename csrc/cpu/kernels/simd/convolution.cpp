// Convolution as matrix products whose left rows are read from the images where they lie. Taps
// that fall on the padding are skipped, and weights are never kept in another layout.

#include <numeric>

#include "cpu/kernels/simd/tiles.h"
#include "cpu/kernels/simd/windows.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// The panels hold `count` of the source's `channels` for each tap in turn.
std::vector<Run> runs_of(const Pattern& pattern, int64_t channels, int64_t count) {
  std::vector<Run> runs;
  for (const auto& [tap, offset] : pattern)
    append(runs, {offset * channels, tap * count, count}, 1);
  return runs;
}

// `weight` is [output, input, tap], from the block's first channels on.
void pack_weight(const Panels& panels, const float* weight, const Geometry& shape, int64_t count,
                 bool forward) {
  const int64_t stride = shape.inputs * shape.taps;
  if (forward) {
    std::vector<int32_t> rows;
    rows.reserve(count * shape.taps);
    for (int64_t channel = 0; channel < count; ++channel) {
      for (int64_t tap = 0; tap < shape.taps; ++tap)
        rows.push_back(static_cast<int32_t>((tap * count) + channel));
    }
    panels.put_columns(weight, stride, std::ssize(rows), [&](int64_t i) { return rows[i]; });
    return;
  }
  for (int64_t channel = 0; channel < count; ++channel, weight += stride) {
    if (shape.taps == 1) {
      panels.put_row(channel, weight);
    } else {
      panels.put_columns(weight, shape.taps, shape.taps,
                         [&](int64_t tap) { return (tap * count) + channel; });
    }
  }
}

// Forward this computes outputs from inputs, and otherwise their gradients the other way.
void slide(const FloatCall& call, const Geometry& shape, bool forward) {
  constexpr int64_t kPanelsSize = 72 << 10;
  const int64_t sources = forward ? shape.inputs : shape.outputs;
  const int64_t targets = forward ? shape.outputs : shape.inputs;
  int64_t width = even_block(targets, shape.taps == 1 ? 256 : 128, kPanelWidth);
  // It decides the order of the sums, and so must not depend on the threads.
  const int64_t depth = even_block(sources, parts(kPanelsSize, width * shape.taps));
  const int64_t threads = thread_count(call, shape);
  // Threads that share columns each pack all their weights, which only many pixels repay.
  if (shape.output_pixels() < 2 * width * shape.taps && parts(targets, width) % threads != 0)
    width = round_up(parts(targets, round_up(parts(targets, width), threads)), kPanelWidth);
  const int64_t across = parts(targets, width);
  const int64_t down = threads / (targets % width == 0 ? std::gcd(threads, across) : 1);
  const std::vector<Region> regions = find_regions(shape, forward);
  const auto [source, weight] = call.inputs<2>();
  const auto [target] = call.outputs<1>();

  call.for_each(across * down, threads > 1, [&](int64_t task) {
    const int64_t column = task % across * width;
    const int64_t share = task / across;
    const auto weights_from = [&](int64_t channel) {
      return weight + (shape.taps * (forward ? (column * shape.inputs) + channel
                                             : (channel * shape.inputs) + column));
    };
    for (int64_t channel = 0; channel < sources; channel += depth) {
      const int64_t count = std::min(depth, sources - channel);
      const Panels panels(count * shape.taps, std::min(width, targets - column));
      pack_weight(panels, weights_from(channel), shape, count, forward);
      const int64_t next = std::min(depth, sources - channel - count);
      const auto [outputs, inputs] =
          forward ? std::pair(panels.columns(), next) : std::pair(next, panels.columns());
      fetched_meanwhile() = {weights_from(channel + count), shape.inputs * shape.taps, outputs,
                             inputs * shape.taps};
      for (const Region& region : regions) {
        const std::vector<Run> runs = runs_of(region.pattern, sources, count);
        const int64_t size = std::ssize(region.pixels);
        const int64_t tiles = parts(size, kTileRows);
        for (int64_t tile = tiles * share / down; tile < tiles * (share + 1) / down; ++tile) {
          Rows rows{.count = std::min(kTileRows, size - (tile * kTileRows))};
          for (int64_t i = 0; i < rows.count; ++i) {
            const Pixel& pixel = region.pixels[(tile * kTileRows) + i];
            rows.left[i] = source + (pixel.source * sources) + channel;
            rows.out[i] = target + (pixel.target * targets) + column;
          }
          multiply(rows, runs, panels, channel > 0);
        }
      }
    }
  });
}

}  // namespace

void convolution(const FloatCall& call) {
  slide(call, {call, call.operands[0], call.operands[1].dims.last(2), call.results[0]}, true);
}

void convolution_input_gradient(const FloatCall& call) {
  slide(call, {call, call.results[0], call.operands[1].dims.last(2), call.operands[0]}, false);
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
