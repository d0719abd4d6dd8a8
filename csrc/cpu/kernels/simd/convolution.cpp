// Convolution as matrix products whose left rows are read from the images where they lie. Taps
// that fall on the padding are skipped, and weights are never kept in another layout.

#include "cpu/kernels/simd/convolution.h"

#include <numeric>

#include "cpu/kernels/simd/winograd.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// The panels hold `count` of the source's `channels` for each tap in turn.
std::vector<Run> runs_of(const Pattern& pattern, int64_t channels, int64_t count) {
  std::vector<Run> runs;
  for (const auto& [tap, offset] : pattern)
    append(runs, {offset * channels, tap * count, count}, 1);
  return runs;
}

// Forward this computes outputs from inputs, and otherwise their gradients the other way.
void slide(const FloatCall& call, const Geometry& shape, bool forward) {
  const Weight weight{call.in(1), shape.inputs * shape.taps, shape.taps, forward};
  if (suits_winograd(shape) && slide_by_winograd(call, shape, weight)) return;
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
  const float* const source = call.in(0);
  float* const target = call.out(0);

  call.for_each(across * down, threads > 1, [&](int64_t task) {
    const int64_t column = task % across * width;
    const int64_t share = task / across;
    for (int64_t channel = 0; channel < sources; channel += depth) {
      const int64_t count = std::min(depth, sources - channel);
      const Panels panels(count * shape.taps, std::min(width, targets - column));
      weight.from(channel, column).pack(panels, count);
      const int64_t next = std::min(depth, sources - channel - count);
      fetched_meanwhile() = weight.from(channel + count, column).lookahead(next, panels.columns());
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

void Weight::pack(const Panels& panels, int64_t sources) const {
  if (is_forward) {
    std::vector<int32_t> rows;
    rows.reserve(sources * taps);
    for (int64_t source = 0; source < sources; ++source) {
      for (int64_t tap = 0; tap < taps; ++tap)
        rows.push_back(static_cast<int32_t>((tap * sources) + source));
    }
    panels.put_columns(data, stride, std::ssize(rows), [&](int64_t i) { return rows[i]; });
    return;
  }
  for (int64_t source = 0; source < sources; ++source) {
    const float* row = data + (source * stride);
    if (taps == 1) {
      panels.put_row(source, row);
    } else {
      panels.put_columns(row, taps, taps, [&](int64_t tap) { return (tap * sources) + source; });
    }
  }
}

void convolution(const FloatCall& call) {
  slide(call, {call, call.operands[0], call.operands[1].dims.last(2), call.results[0]}, true);
}

void convolution_input_gradient(const FloatCall& call) {
  slide(call, {call, call.results[0], call.operands[1].dims.last(2), call.operands[0]}, false);
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
