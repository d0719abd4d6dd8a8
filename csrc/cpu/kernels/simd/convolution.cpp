// Convolution as matrix products whose left rows are read from the images where they lie. Taps
// that fall on the padding are skipped, and weights are never kept in another layout.

#include <ranges>

#include "cpu/kernels/simd/matmul.h"
#include "cpu/kernels/simd/sum.h"
#include "cpu/kernels/simd/windows.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

int64_t task_count(const FloatCall& call, const Geometry& shape) {
  return call.task_count(shape.batch * shape.y.output * shape.x.output * shape.outputs *
                         shape.inputs * shape.taps / kTermsPerElement);
}

// Joins `run` to the last one if it follows on. `step` is from one term of a left row to the next.
void append(std::vector<Run>& runs, const Run& run, int64_t step) {
  if (!runs.empty() && runs.back().left + (runs.back().length * step) == run.left &&
      runs.back().right + runs.back().length == run.right) {
    runs.back().length += run.length;
  } else {
    runs.push_back(run);
  }
}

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
  const int64_t width = even_block(targets, shape.taps == 1 ? 256 : 128, kPanelWidth);
  const int64_t depth = even_block(sources, parts(kPanelsSize, width * shape.taps));
  const int64_t across = parts(targets, width);
  const int64_t tasks = task_count(call, shape);
  const int64_t down = parts(tasks, across);
  const std::vector<Region> regions = find_regions(shape, forward);
  const auto [source, weight] = call.inputs<2>();
  const auto [target] = call.outputs<1>();

  call.for_each(across * down, tasks > 1, [&](int64_t task) {
    const int64_t column = task % across * width;
    const int64_t share = task / across;
    for (int64_t channel = 0; channel < sources; channel += depth) {
      const int64_t count = std::min(depth, sources - channel);
      const Panels panels(count * shape.taps, std::min(width, targets - column));
      const int64_t corner =
          forward ? (column * shape.inputs) + channel : (channel * shape.inputs) + column;
      pack_weight(panels, weight + (corner * shape.taps), shape, count, forward);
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

constexpr int64_t kPixelBlock = 256;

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

// Each tap's runs, from strips of the output pixels [first, end) to the input pixels under it. The
// stride along x is 1.
void find_runs(const Geometry& shape, int64_t first, int64_t end,
               std::span<std::vector<Run>> runs) {
  for (int64_t tap = 0; tap < shape.taps; ++tap) {
    runs[tap].clear();
    const int64_t shift = (tap % shape.x.taps * shape.x.dilation) - shape.x.padding;
    for (int64_t line = first / shape.x.output; line * shape.x.output < end; ++line) {
      const int64_t y = shape.y.input_at(line % shape.y.output, tap / shape.x.taps);
      const int64_t start = line * shape.x.output;
      const int64_t begin = std::max({first - start, -shift, int64_t{0}});
      const int64_t stop = std::min({end - start, shape.x.input - shift, shape.x.output});
      if (y < 0 || begin >= stop) continue;
      const int64_t source =
          (((line / shape.y.output * shape.y.input) + y) * shape.x.input) + shift;
      append(runs[tap], {(start + begin - first) * kTileRows, source + begin, stop - begin},
             kTileRows);
    }
  }
}

// Where the taps lie close and move by single pixels, all can share one packing of both operands.
bool taps_share_packing(const Geometry& shape) {
  constexpr int64_t kShortestLine = 6;
  return shape.x.stride == 1 && shape.y.stride == 1 &&
         (shape.x.output >= kShortestLine || shape.x.taps == 1) &&
         shape.x.input * (shape.y.taps - 1) * shape.y.dilation <= 4 * kPixelBlock;
}

void sum_taps_together(const Geometry& shape, const WeightBlock& block) {
  const int64_t pixels = shape.batch * shape.y.output * shape.x.output;
  std::vector<std::vector<Run>> runs(shape.taps);
  for (int64_t first = 0; first < pixels; first += kPixelBlock) {
    const int64_t depth = std::min(kPixelBlock, pixels - first);
    find_runs(shape, first, first + depth, runs);
    int64_t lowest = shape.batch * shape.y.input * shape.x.input;
    int64_t end = 0;
    for (const Run& run : runs | std::views::join) {
      lowest = std::min(lowest, run.right);
      end = std::max(end, run.right + run.length);
    }
    for (Run& run : runs | std::views::join) run.right -= lowest;
    const Strips strips(block.rows, depth);
    const Panels panels(std::max<int64_t>(end - lowest, 0), block.columns);
    for (int64_t k = 0; k < depth; ++k)
      strips.put_column(k, block.grad + ((first + k) * shape.outputs));
    for (int64_t k = lowest; k < end; ++k)
      panels.put_row(k - lowest, block.input + (k * shape.inputs));
    for (int64_t tap = 0; tap < shape.taps; ++tap)
      strips.multiply(runs[tap], panels, block.of_tap(tap), block.columns, first > 0);
  }
}

// The output pixels of one image at which a tap lies on the input.
std::vector<Pixel> pixels_of_tap(const Geometry& shape, int64_t tap) {
  std::vector<Pixel> list;
  for (int64_t y = 0; y < shape.y.output; ++y) {
    const int64_t from_y = shape.y.input_at(y, tap / shape.x.taps);
    for (int64_t x = 0; from_y >= 0 && x < shape.x.output; ++x) {
      const int64_t from_x = shape.x.input_at(x, tap % shape.x.taps);
      if (from_x >= 0)
        list.push_back({(y * shape.x.output) + x, (from_y * shape.x.input) + from_x});
    }
  }
  return list;
}

void sum_taps_apart(const Geometry& shape, std::span<const std::vector<Pixel>> lists,
                    const WeightBlock& block) {
  const Pixel area{shape.y.output * shape.x.output, shape.y.input * shape.x.input};
  for (int64_t first = 0; first < shape.batch * area.target; first += kPixelBlock) {
    for (int64_t tap = 0; tap < shape.taps; ++tap) {
      const std::vector<Pixel>& list = lists[tap];
      const int64_t size = std::ssize(list);
      const int64_t depth = std::min(kPixelBlock, (shape.batch * size) - first);
      if (size == 0 && first == 0) std::fill_n(block.of_tap(tap), block.rows * block.columns, 0);
      if (depth <= 0) continue;
      const Strips strips(block.rows, depth);
      const Panels panels(depth, block.columns);
      for (int64_t k = 0, image = first / size, place = first % size; k < depth; ++k) {
        const Pixel& pixel = list[place];
        strips.put_column(k, block.grad + (((image * area.target) + pixel.target) * shape.outputs));
        panels.put_row(k, block.input + (((image * area.source) + pixel.source) * shape.inputs));
        if (++place == size) place = 0, ++image;
      }
      strips.multiply(panels, block.of_tap(tap), block.columns, first > 0);
    }
  }
}

void weight_gradient_by_tap(const FloatCall& call, const Geometry& shape) {
  const int64_t tasks = task_count(call, shape);
  const int64_t width = even_block(shape.inputs, shape.taps == 1 ? 256 : 128, kPanelWidth);
  const int64_t across = parts(shape.inputs, width);
  const int64_t most =
      std::min(22 * kTileRows, parts(shape.outputs, parts(parts(tasks, 2), across)));
  const int64_t height = even_block(shape.outputs, most, kTileRows);
  std::vector<std::vector<Pixel>> lists(taps_share_packing(shape) ? 0 : shape.taps);
  for (int64_t tap = 0; tap < std::ssize(lists); ++tap) lists[tap] = pixels_of_tap(shape, tap);

  call.for_each(parts(shape.outputs, height) * across, tasks > 1, [&](int64_t task) {
    const int64_t row = task / across * height;
    const int64_t column = task % across * width;
    const int64_t rows = std::min(height, shape.outputs - row);
    const int64_t columns = std::min(width, shape.inputs - column);
    thread_local Scratch scratch;
    const WeightBlock block{call.in(0) + row, call.in(1) + column, rows, columns,
                            scratch.take(shape.taps * rows * columns)};
    lists.empty() ? sum_taps_together(shape, block) : sum_taps_apart(shape, lists, block);
    for (int64_t i = 0; i < rows; ++i) {
      float* const out = call.out(0) + ((((row + i) * shape.inputs) + column) * shape.taps);
      if (shape.taps == 1) {
        std::copy_n(block.sums + (i * columns), columns, out);
      } else {
        transpose(block.sums + (i * columns), rows * columns, shape.taps, columns,
                  [&](int64_t channel) { return out + (channel * shape.taps); });
      }
    }
  });
}

// Too few channels would not fill a vector, so each pixel's patch is copied out as one row.
void weight_gradient_by_patch(const FloatCall& call, const Geometry& shape) {
  const int64_t length = shape.inputs * shape.taps;
  const int64_t size = shape.outputs * length;
  const int64_t pixels = shape.batch * shape.y.output * shape.x.output;
  const int64_t blocks = parts(pixels, kPixelBlock);
  // Their number decides the order of the sums, and so must not depend on the threads.
  const int64_t tasks = std::min<int64_t>(parts(blocks, 8), 16);
  const auto [grad, input] = call.inputs<2>();
  std::vector<float> sums(tasks * size);

  call.for_each(tasks, task_count(call, shape) > 1, [&](int64_t task) {
    thread_local Scratch scratch;
    float* const patches = scratch.take(kPixelBlock * length);
    for (int64_t block = blocks * task / tasks; block < blocks * (task + 1) / tasks; ++block) {
      const int64_t first = block * kPixelBlock;
      const int64_t depth = std::min(kPixelBlock, pixels - first);
      std::fill_n(patches, depth * length, 0);
      for (int64_t k = 0; k < depth; ++k) {
        const int64_t line = (first + k) / shape.x.output;
        const int64_t x = (first + k) % shape.x.output;
        const int64_t top = line / shape.y.output * shape.y.input;
        for (int64_t tap_y = 0; tap_y < shape.y.taps; ++tap_y) {
          const int64_t from_y = shape.y.input_at(line % shape.y.output, tap_y);
          for (int64_t tap_x = 0; from_y >= 0 && tap_x < shape.x.taps; ++tap_x) {
            const int64_t from_x = shape.x.input_at(x, tap_x);
            const float* from =
                input + ((((top + from_y) * shape.x.input) + from_x) * shape.inputs);
            float* to = patches + (k * length) + (tap_y * shape.x.taps) + tap_x;
            for (int64_t i = 0; from_x >= 0 && i < shape.inputs; ++i) to[i * shape.taps] = from[i];
          }
        }
      }
      multiply({grad + (first * shape.outputs), 1, shape.outputs}, {patches, length},
               {shape.outputs, depth, length}, sums.data() + (task * size), length, true);
    }
  });
  add_up(sums, {call.out(0), static_cast<size_t>(size)});
}

}  // namespace

void convolution(const FloatCall& call) {
  slide(call, {call, call.operands[0], call.operands[1].dims.last(2), call.results[0]}, true);
}

void convolution_input_gradient(const FloatCall& call) {
  slide(call, {call, call.results[0], call.operands[1].dims.last(2), call.operands[0]}, false);
}

void convolution_weight_gradient(const FloatCall& call) {
  const Geometry shape(call, call.operands[1], call.results[0].dims.last(2), call.operands[0]);
  (shape.inputs < 16 ? weight_gradient_by_patch : weight_gradient_by_tap)(call, shape);
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
