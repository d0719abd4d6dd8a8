// The gradient of a convolution's weight, as matrix products that sum over the pixels.

#include <atomic>
#include <numeric>
#include <ranges>

#include "cpu/kernels/simd/sum.h"
#include "cpu/kernels/simd/winograd.h"
#include "cpu/kernels/simd/zeros.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

constexpr int64_t kPixelBlock = 256;

// The runs of each tap from `first_tap` on, from strips of the output pixels [first, end) to the
// input pixels under it. The stride along x is 1.
void find_runs(const Geometry& shape, int64_t first, int64_t end, int64_t first_tap,
               std::span<std::vector<Run>> runs) {
  for (std::vector<Run>& of_tap : runs) of_tap.clear();
  for (int64_t line = first / shape.x.output; line * shape.x.output < end; ++line) {
    const int64_t start = line * shape.x.output;
    for (int64_t row = 0; row < std::ssize(runs); row += shape.x.taps) {
      const int64_t under = shape.line_under(line, first_tap + row);
      for (int64_t tap = 0; under >= 0 && tap < shape.x.taps; ++tap) {
        const int64_t shift = (tap * shape.x.dilation) - shape.x.padding;
        const int64_t begin = std::max({first - start, -shift, int64_t{0}});
        const int64_t stop = std::min({end - start, shape.x.input - shift, shape.x.output});
        if (begin >= stop) continue;
        append(runs[row + tap],
               {(start + begin - first) * kTileRows, (under * shape.x.input) + shift + begin,
                stop - begin},
               kTileRows);
      }
    }
  }
}

// Where the taps lie close and move by single pixels, those of a plane can share one packing of
// both operands.
bool taps_share_packing(const Geometry& shape) {
  constexpr int64_t kShortestLine = 6;
  return shape.x.stride == 1 && shape.y.stride == 1 && shape.z.stride == 1 &&
         (shape.x.output >= kShortestLine || shape.x.taps == 1) &&
         shape.x.input * (shape.y.taps - 1) * shape.y.dilation <= 4 * kPixelBlock;
}

void sum_taps_together(const Geometry& shape, const WeightBlock& block, Packing packing) {
  const int64_t pixels = shape.output_pixels();
  std::vector<std::vector<Run>> runs(shape.y.taps * shape.x.taps);
  for (int64_t first = 0; first < pixels; first += kPixelBlock) {
    const int64_t depth = std::min(kPixelBlock, pixels - first);
    const Strips strips(block.rows, depth);
    strips.put_columns(0, depth, block.grad + (first * shape.output_stride), shape.output_stride);
    for (int64_t first_tap = 0; first_tap < shape.taps; first_tap += std::ssize(runs)) {
      find_runs(shape, first, first + depth, first_tap, runs);
      int64_t lowest = shape.batch * shape.input_area();
      int64_t end = 0;
      for (const Run& run : runs | std::views::join) {
        lowest = std::min(lowest, run.right);
        end = std::max(end, run.right + run.length);
      }
      for (Run& run : runs | std::views::join) run.right -= lowest;
      const Panels panels(std::max<int64_t>(end - lowest, 0), block.columns, packing);
      panels.put_rows(block.input + (lowest * shape.input_stride), shape.input_stride);
      for (int64_t tap = 0; tap < std::ssize(runs); ++tap)
        strips.multiply(runs[tap], panels, block.of_tap(first_tap + tap), block.columns, first > 0);
    }
  }
}

// The output pixels of one sample at which a tap lies on the input.
std::vector<Pixel> pixels_of_tap(const Geometry& shape, int64_t tap) {
  std::vector<Pixel> list;
  for (int64_t line = 0; line < shape.z.output * shape.y.output; ++line) {
    const int64_t under = shape.line_under(line, tap);
    for (int64_t x = 0; under >= 0 && x < shape.x.output; ++x) {
      const int64_t from_x = shape.x.input_at(x, tap % shape.x.taps);
      if (from_x >= 0)
        list.push_back({(line * shape.x.output) + x, (under * shape.x.input) + from_x});
    }
  }
  return list;
}

void sum_taps_apart(const Geometry& shape, std::span<const std::vector<Pixel>> lists,
                    const WeightBlock& block, Packing packing) {
  const Pixel area{shape.output_area(), shape.input_area()};
  for (int64_t first = 0; first < shape.batch * area.target; first += kPixelBlock) {
    for (int64_t tap = 0; tap < shape.taps; ++tap) {
      const std::vector<Pixel>& list = lists[tap];
      const int64_t size = std::ssize(list);
      const int64_t depth = std::min(kPixelBlock, (shape.batch * size) - first);
      if (size == 0 && first == 0) std::fill_n(block.of_tap(tap), block.rows * block.columns, 0);
      if (depth <= 0) continue;
      const Strips strips(block.rows, depth);
      const Panels panels(depth, block.columns, packing);
      for (int64_t k = 0, image = first / size, place = first % size; k < depth; ++k) {
        const Pixel& pixel = list[place];
        strips.put_columns(
            k, 1, block.grad + (((image * area.target) + pixel.target) * shape.output_stride), 0);
        panels.put_row(k,
                       block.input + (((image * area.source) + pixel.source) * shape.input_stride));
        if (++place == size) place = 0, ++image;
      }
      strips.multiply(panels, block.of_tap(tap), block.columns, first > 0);
    }
  }
}

// A small weight has too few blocks for the threads, which therefore share out the samples too.
// Their number of parts decides the order of the sums, and so does not depend on the threads.
int64_t parts_of_batch(const Geometry& shape) {
  constexpr int64_t kLargeWeight = 1 << 17;
  constexpr int64_t kFewestPixels = 8 * kPixelBlock;
  if (shape.outputs * shape.inputs * shape.taps > kLargeWeight) return 1;
  const int64_t pixels = shape.output_pixels();
  return std::bit_floor<uint64_t>(
      std::clamp<int64_t>(pixels / kFewestPixels, 1, std::min<int64_t>(shape.batch, 8)));
}

template <class SumTaps>
void weight_gradient_by_tap(const FloatCall& call, const Geometry& shape, const SumTaps& sum_taps) {
  const int64_t threads = thread_count(call, shape);
  const int64_t batches = parts_of_batch(shape);
  const int64_t width = even_block(shape.inputs, shape.taps == 1 ? 256 : 128, kPanelWidth);
  const int64_t across = parts(shape.inputs, width);
  const int64_t alike = batches * (shape.inputs % width == 0 ? across : 1);
  const int64_t down =
      round_up(parts(shape.outputs, 22 * kTileRows), threads / std::gcd(threads, alike));
  const int64_t height = round_up(parts(shape.outputs, down), kTileRows);
  const int64_t size = call.results[0].size();
  thread_local Scratch for_shares;
  float* const shares = batches > 1 ? for_shares.take(batches * size) : call.out(0);

  // A thread takes a run of tasks, and so gets narrow last columns as often as the others.
  const int64_t blocks = parts(shape.outputs, height) * across;
  call.for_each(blocks * batches, threads > 1, [&](int64_t task) {
    const int64_t share = task / blocks;
    const int64_t row = task % blocks / across * height;
    const int64_t column = task % across * width;
    const int64_t rows = std::min(height, shape.outputs - row);
    const int64_t columns = std::min(width, shape.inputs - column);
    const int64_t first = shape.batch * share / batches;
    Geometry part = shape;
    part.batch = (shape.batch * (share + 1) / batches) - first;
    thread_local Scratch scratch;
    const WeightBlock block{call.in(0) + (first * shape.output_area() * shape.output_stride) + row,
                            call.in(1) + (first * shape.input_area() * shape.input_stride) + column,
                            rows, columns, scratch.take(shape.taps * rows * columns)};
    const int64_t stride = shape.inputs * shape.taps;
    float* out = shares + (share * size) + (row * stride) + (column * shape.taps);
    fetched_meanwhile().right =
        Lookahead(out, stride, rows, columns * shape.taps)
            .spread_over(turns_in(rows, part.output_pixels() * shape.taps, columns));
    sum_taps(part, block);
    for (int64_t i = 0; i < rows; ++i, out += stride) {
      if (shape.taps == 1) {
        std::copy_n(block.sums + (i * columns), columns, out);
      } else {
        transpose(block.sums + (i * columns), rows * columns, shape.taps, columns,
                  [&](int64_t channel) { return out + (channel * shape.taps); });
      }
    }
  });
  if (batches > 1) add_up({shares, shares + (batches * size)}, {call.out(0), call.out(0) + size});
}

// The shape as if the padding were a part of the input. No patch may reach beyond that, whatever
// sizes a transposed convolution's gradient was given.
Geometry without_padding(Geometry shape) {
  for (Axis* axis : {&shape.z, &shape.y, &shape.x}) {
    axis->input =
        std::max(axis->input + (2 * std::exchange(axis->padding, 0)),
                 ((axis->output - 1) * axis->stride) + ((axis->taps - 1) * axis->dilation) + 1);
  }
  return shape;
}

std::vector<float> padded_input(const FloatCall& call, const Geometry& shape,
                                const Geometry& padded) {
  std::vector<float> pixels(shape.batch * padded.input_area() * shape.inputs);
  const int64_t length = shape.x.input * shape.inputs;
  call.for_each_row(shape.batch * shape.z.input * shape.y.input, length, [&](int64_t line) {
    const auto [plane, y] = std::div(line, shape.y.input);
    const auto [sample, z] = std::div(plane, shape.z.input);
    const int64_t to =
        (((sample * padded.z.input) + z + shape.z.padding) * padded.y.input) + y + shape.y.padding;
    std::copy_n(call.in(1) + (line * length), length,
                &pixels[((to * padded.x.input) + shape.x.padding) * shape.inputs]);
  });
  return pixels;
}

// Too few channels would not fill a vector, which therefore runs along the outputs. Each element of
// a patch is a left row, whose terms are read from the padded input where they lie.
void weight_gradient_by_patch(const FloatCall& call, const Geometry& shape, Packing packing) {
  const Geometry padded = without_padding(shape);
  const int64_t width = padded.x.input;
  const std::vector<float> input = padded_input(call, shape, padded);
  const int64_t length = shape.inputs * shape.taps;
  const int64_t size = length * shape.outputs;
  const int64_t pixels = shape.output_pixels();
  const int64_t blocks = parts(pixels, kPixelBlock);
  // Their number decides the order of the sums, and so must not depend on the threads.
  const int64_t tasks = std::min<int64_t>(parts(blocks, 8), 16);
  std::vector<float> shares(tasks * size);

  const auto add_block = [&](int64_t first, int64_t end, float* sums) {
    const Panels panels(end - first, shape.outputs, packing);
    panels.put_rows(call.in(0) + (first * shape.output_stride), shape.output_stride);
    std::vector<Run> runs;
    for (int64_t k = first; k < end; k += runs.back().length) {
      const auto [line, x] = std::div(k, shape.x.output);
      const int64_t y = padded.line_under(line, 0);
      runs.push_back({((y * width) + (x * shape.x.stride)) * shape.inputs, k - first,
                      std::min(shape.x.output - x, end - k)});
    }
    for (int64_t row = 0; row < length; row += kTileRows) {
      Rows rows{.count = std::min(kTileRows, length - row), .step = shape.x.stride * shape.inputs};
      for (int64_t i = 0; i < rows.count; ++i) {
        const auto [channel, tap] = std::div(row + i, shape.taps);
        const int64_t pixel =
            (padded.line_under(0, tap) * width) + (tap % shape.x.taps * shape.x.dilation);
        rows.left[i] = &input[(pixel * shape.inputs) + channel];
        rows.out[i] = sums + ((row + i) * shape.outputs);
      }
      multiply(rows, runs, panels, true);
    }
  };
  call.for_each(tasks, thread_count(call, shape) > 1, [&](int64_t task) {
    for (int64_t block = blocks * task / tasks; block < blocks * (task + 1) / tasks; ++block)
      add_block(block * kPixelBlock, std::min(pixels, (block + 1) * kPixelBlock),
                &shares[task * size]);
  });
  std::vector<float> total(size);
  add_up(shares, total);
  transpose(total.data(), shape.outputs, length, shape.outputs,
            [&](int64_t output) { return call.out(0) + (output * length); });
}

}  // namespace

void weight_gradient(const FloatCall& call, Packing packing) {
  const Geometry shape(call, call.operands[1], call.results[0].dims.subspan(2), call.operands[0]);
  if (packing == Packing::kFloats && shape.is_product() && parts_of_batch(shape) == 1) {
    multiply_operands(
        call, {shape.outputs, shape.inputs},
        {shape.output_pixels(), graph::Ints{1, shape.outputs}, graph::Ints{shape.inputs, 1}});
    return;
  }
  if (packing == Packing::kFloats && suits_winograd(shape)) {
    std::atomic<bool> is_finite = true;
    weight_gradient_by_tap(call, shape, [&](const Geometry& part, const WeightBlock& block) {
      sum_taps_by_winograd(part, block);
      if (!are_finite<float>(block.sums, shape.taps * block.rows * block.columns))
        is_finite = false;
    });
    if (is_finite) return;
  }
  if (shape.inputs < 16 && shape.inputs == shape.input_stride) {
    weight_gradient_by_patch(call, shape, packing);
  } else if (taps_share_packing(shape)) {
    weight_gradient_by_tap(call, shape, [&](const Geometry& part, const WeightBlock& block) {
      sum_taps_together(part, block, packing);
    });
  } else {
    std::vector<std::vector<Pixel>> lists(shape.taps);
    for (int64_t tap = 0; tap < shape.taps; ++tap) lists[tap] = pixels_of_tap(shape, tap);
    weight_gradient_by_tap(call, shape, [&](const Geometry& part, const WeightBlock& block) {
      sum_taps_apart(part, lists, block, packing);
    });
  }
}

void convolution_weight_gradient(const FloatCall& call) { weight_gradient(call, Packing::kFloats); }

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
