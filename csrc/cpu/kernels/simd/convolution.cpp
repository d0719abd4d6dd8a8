// Convolution as matrix products whose left rows are read from the images where they lie. Taps
// that fall on the padding are skipped, and weights are never kept in another layout.

#include <map>

#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/matmul.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// One spatial dim.
struct Axis {
  // The input position under a tap of an output position, or -1.
  int64_t input_at(int64_t position, int64_t tap) const {
    const int64_t found = (position * stride) - padding + (tap * dilation);
    return found >= 0 && found < input ? found : -1;
  }

  int64_t output_at(int64_t position, int64_t tap) const {
    const int64_t shifted = position + padding - (tap * dilation);
    return shifted >= 0 && shifted % stride == 0 && shifted / stride < output ? shifted / stride
                                                                              : -1;
  }

  int64_t input, output, taps, stride, padding, dilation;
};

struct Geometry {
  Geometry(const FloatCall& call, const Array& input, const Array& weight, const Array& output)
      : batch(input.dims[0]), inputs(input.dims[3]), outputs(output.dims[3]) {
    const auto given = encoding::decode<ConvolutionParameters>(call.parameters);
    y = {input.dims[1],  output.dims[1],  weight.dims[2],
         given.stride_y, given.padding_y, given.dilation_y};
    x = {input.dims[2],  output.dims[2],  weight.dims[3],
         given.stride_x, given.padding_x, given.dilation_x};
    taps = y.taps * x.taps;
    tasks = call.task_count(output.size() * inputs * taps / kTermsPerElement);
  }

  int64_t batch, inputs, outputs, taps, tasks;
  Axis y, x;
};

// Taps, each with its source relative to that of the first.
using Pattern = std::vector<std::pair<int64_t, int64_t>>;

// A pixel to compute, and the one under its first tap.
struct Pixel {
  int64_t target;
  int64_t source;
};

std::map<Pattern, std::vector<Pixel>> sort_by_pattern(const Axis& axis, bool forward) {
  std::map<Pattern, std::vector<Pixel>> groups;
  for (int64_t target = 0; target < (forward ? axis.output : axis.input); ++target) {
    Pattern pattern;
    int64_t first = 0;
    for (int64_t tap = 0; tap < axis.taps; ++tap) {
      const int64_t source = forward ? axis.input_at(target, tap) : axis.output_at(target, tap);
      if (source < 0) continue;
      if (pattern.empty()) first = source;
      pattern.emplace_back(tap, source - first);
    }
    groups[pattern].push_back({target, first});
  }
  return groups;
}

// Pixels that have the same taps can share a tile.
struct Region {
  Pattern pattern;
  std::vector<Pixel> pixels;
};

std::vector<Region> find_regions(const Geometry& shape, bool forward) {
  const auto ends = [&](const Axis& axis) {
    return forward ? Pixel{axis.output, axis.input} : Pixel{axis.input, axis.output};
  };
  const Pixel height = ends(shape.y);
  const Pixel width = ends(shape.x);
  const auto columns = sort_by_pattern(shape.x, forward);
  std::vector<Region> regions;
  for (const auto& [down, ys] : sort_by_pattern(shape.y, forward)) {
    for (const auto& [across, xs] : columns) {
      Region& region = regions.emplace_back();
      for (const auto& [tap_y, dy] : down) {
        for (const auto& [tap_x, dx] : across)
          region.pattern.emplace_back((tap_y * shape.x.taps) + tap_x, (dy * width.source) + dx);
      }
      region.pixels.reserve(shape.batch * ys.size() * xs.size());
      for (int64_t image = 0; image < shape.batch; ++image) {
        for (const Pixel& y : ys) {
          for (const Pixel& x : xs) {
            region.pixels.push_back(
                {(((image * height.target) + y.target) * width.target) + x.target,
                 (((image * height.source) + y.source) * width.source) + x.source});
          }
        }
      }
    }
  }
  return regions;
}

// The panels hold `count` of the source's `channels` for each tap in turn.
std::vector<Run> runs_of(const Pattern& pattern, int64_t channels, int64_t count) {
  std::vector<Run> runs;
  for (const auto& [tap, offset] : pattern) {
    const Run run{offset * channels, tap * count, count};
    if (!runs.empty() && runs.back().left + runs.back().length == run.left &&
        runs.back().right + runs.back().length == run.right) {
      runs.back().length += count;
    } else {
      runs.push_back(run);
    }
  }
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
  const int64_t down = parts(shape.tasks, across);
  const std::vector<Region> regions = find_regions(shape, forward);
  const auto [source, weight] = call.inputs<2>();
  const auto [target] = call.outputs<1>();

  call.for_each(across * down, shape.tasks > 1, [&](int64_t task) {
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

// For each tap, the output pixels of one image at which it lies on the input.
std::vector<std::vector<Pixel>> pixels_by_tap(const Geometry& shape) {
  std::vector<std::vector<Pixel>> lists(shape.taps);
  for (int64_t tap = 0; tap < shape.taps; ++tap) {
    for (int64_t y = 0; y < shape.y.output; ++y) {
      const int64_t from_y = shape.y.input_at(y, tap / shape.x.taps);
      for (int64_t x = 0; from_y >= 0 && x < shape.x.output; ++x) {
        const int64_t from_x = shape.x.input_at(x, tap % shape.x.taps);
        if (from_x >= 0)
          lists[tap].push_back({(y * shape.x.output) + x, (from_y * shape.x.input) + from_x});
      }
    }
  }
  return lists;
}

void weight_gradient_by_tap(const FloatCall& call, const Geometry& shape) {
  const auto lists = pixels_by_tap(shape);
  const Pixel area{shape.y.output * shape.x.output, shape.y.input * shape.x.input};
  const int64_t width = even_block(shape.inputs, shape.taps == 1 ? 256 : 128, kPanelWidth);
  const int64_t across = parts(shape.inputs, width);
  const int64_t most =
      std::min(22 * kTileRows, parts(shape.outputs, parts(parts(shape.tasks, 2), across)));
  const int64_t height = even_block(shape.outputs, most, kTileRows);
  const auto [grad, input] = call.inputs<2>();

  call.for_each(parts(shape.outputs, height) * across, shape.tasks > 1, [&](int64_t task) {
    const int64_t row = task / across * height;
    const int64_t column = task % across * width;
    const int64_t rows = std::min(height, shape.outputs - row);
    const int64_t columns = std::min(width, shape.inputs - column);
    thread_local Scratch scratch;
    float* const sums = scratch.take(shape.taps * rows * columns);
    for (int64_t first = 0; first < shape.batch * area.target; first += kPixelBlock) {
      for (int64_t tap = 0; tap < shape.taps; ++tap) {
        const std::vector<Pixel>& list = lists[tap];
        const int64_t size = std::ssize(list);
        float* const of_tap = sums + (tap * rows * columns);
        const int64_t depth = std::min(kPixelBlock, (shape.batch * size) - first);
        if (size == 0 && first == 0) std::fill_n(of_tap, rows * columns, 0);
        if (depth <= 0) continue;
        const Strips strips(rows, depth);
        const Panels panels(depth, columns);
        for (int64_t k = 0, image = first / size, place = first % size; k < depth; ++k) {
          const Pixel& pixel = list[place];
          strips.put_column(k,
                            grad + (((image * area.target) + pixel.target) * shape.outputs) + row);
          panels.put_row(k,
                         input + (((image * area.source) + pixel.source) * shape.inputs) + column);
          if (++place == size) place = 0, ++image;
        }
        strips.multiply(panels, of_tap, columns, first > 0);
      }
    }
    for (int64_t i = 0; i < rows; ++i) {
      float* const out = call.out(0) + ((((row + i) * shape.inputs) + column) * shape.taps);
      transpose(sums + (i * columns), rows * columns, shape.taps, columns,
                [&](int64_t channel) { return out + (channel * shape.taps); });
    }
  });
}

// Too few channels would not fill a vector, so each pixel's patch is copied out as one row.
void weight_gradient_by_patch(const FloatCall& call, const Geometry& shape) {
  const int64_t length = shape.inputs * shape.taps;
  const int64_t size = shape.outputs * length;
  const int64_t pixels = shape.batch * shape.y.output * shape.x.output;
  const int64_t blocks = parts(pixels, kPixelBlock);
  const int64_t tasks = std::min(shape.tasks, blocks);
  const auto [grad, input] = call.inputs<2>();
  std::vector<float> sums(tasks * size);

  call.for_each(tasks, tasks > 1, [&](int64_t task) {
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
  for (int64_t i = size; i < tasks * size; ++i) sums[i % size] += sums[i];
  std::copy_n(sums.data(), size, call.out(0));
}

}  // namespace

void convolution(const FloatCall& call) {
  slide(call, {call, call.operands[0], call.operands[1], call.results[0]}, true);
}

void convolution_input_gradient(const FloatCall& call) {
  slide(call, {call, call.results[0], call.operands[1], call.operands[0]}, false);
}

void convolution_weight_gradient(const FloatCall& call) {
  const Geometry shape(call, call.operands[1], call.results[0], call.operands[0]);
  (shape.inputs < 16 ? weight_gradient_by_patch : weight_gradient_by_tap)(call, shape);
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
