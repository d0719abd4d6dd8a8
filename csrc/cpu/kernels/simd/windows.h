// Which pixels the taps of a convolution join.
#pragma once

#include <vector>

#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/tiles.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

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

  // Forward the targets are outputs and the sources inputs, and otherwise the other way round.
  int64_t targets(bool forward) const { return forward ? output : input; }
  int64_t sources(bool forward) const { return targets(!forward); }
  int64_t source_at(bool forward, int64_t target, int64_t tap) const {
    return forward ? input_at(target, tap) : output_at(target, tap);
  }

  bool is_point() const { return input == 1 && output == 1 && taps == 1 && padding == 0; }

  int64_t input, output, taps, stride, padding, dilation;
};

// From one pixel of some images to the next. That is more than their channels if they are a
// group's.
inline int64_t pixel_stride(const Array& images) {
  return images.strides.empty() ? images.dims.back() : images.strides[images.dims.size() - 2];
}

struct Geometry {
  // `window` has the weight's spatial dims.
  Geometry(const ConvolutionParameters& given, const Array& input, graph::IntSpan window,
           const Array& output);
  Geometry(const FloatCall& call, const Array& input, graph::IntSpan window, const Array& output)
      : Geometry(encoding::decode<ConvolutionParameters>(call.parameters), input, window, output) {}

  // Of one sample.
  int64_t input_area() const { return z.input * y.input * x.input; }
  int64_t output_area() const { return z.output * y.output * x.output; }
  int64_t output_pixels() const { return batch * output_area(); }

  // Whether the convolution is one product of dense matrices.
  bool is_product() const {
    const auto is_plain = [](const Axis& axis) {
      return axis.stride == 1 && axis.padding == 0 && axis.input == axis.output;
    };
    return taps == 1 && is_plain(z) && is_plain(y) && is_plain(x) && input_stride == inputs &&
           output_stride == outputs;
  }

  // Lines run along x, and are numbered through the batch. This gives the input's line under a tap
  // of the output's, or -1.
  int64_t line_under(int64_t line, int64_t tap) const {
    const auto [plane, row] = std::div(line, y.output);
    const auto [sample, slice] = std::div(plane, z.output);
    const int64_t from_y = y.input_at(row, tap / x.taps % y.taps);
    const int64_t from_z = z.input_at(slice, tap / x.taps / y.taps);
    return from_y < 0 || from_z < 0 ? -1 : (((sample * z.input) + from_z) * y.input) + from_y;
  }

  int64_t batch, inputs, outputs, taps;
  // Of pixels.
  int64_t input_stride, output_stride;
  // Planes that the window keeps apart count as samples.
  Axis z, y, x;
};

// Of a dense convolution.
inline int64_t thread_count(const FloatCall& call, const Geometry& shape) {
  return call.thread_count(shape.output_pixels() * shape.outputs * shape.inputs * shape.taps /
                           kTermsPerElement);
}

// Of a depthwise convolution. The number decides the order of the weight's sums, and so must not
// depend on the threads.
inline int64_t share_count(const Geometry& shape) {
  return std::min<int64_t>(parts(shape.output_pixels(), 64), 64);
}

// Of a weight that has its taps between two other dims.
inline graph::IntSpan window_between(const Array& weight) {
  return weight.dims.subspan(1, weight.dims.size() - 2);
}

// Taps, each with its source relative to that of the first.
using Pattern = std::vector<std::pair<int64_t, int64_t>>;

// A pixel to compute, and the one under its first tap.
struct Pixel {
  int64_t target;
  int64_t source;
};

// Pixels that have the same taps can share a tile.
struct Region {
  Pattern pattern;
  std::vector<Pixel> pixels;
};

std::vector<Region> find_regions(const Geometry& shape, bool forward);

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
