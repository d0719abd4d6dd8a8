#include "cpu/kernels/simd/windows.h"

#include <map>

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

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

}  // namespace

Geometry::Geometry(const FloatCall& call, const Array& input, graph::IntSpan window,
                   const Array& output)
    : batch(input.dims[0]),
      inputs(input.dims[3]),
      outputs(output.dims[3]),
      taps(graph::product(window)) {
  const auto given = encoding::decode<ConvolutionParameters>(call.parameters);
  y = {input.dims[1], output.dims[1], window[0], given.stride_y, given.padding_y, given.dilation_y};
  x = {input.dims[2], output.dims[2], window[1], given.stride_x, given.padding_x, given.dilation_x};
}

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
      region.pixels.resize(shape.batch * ys.size() * xs.size());
      auto next = region.pixels.begin();
      for (int64_t image = 0; image < shape.batch; ++image) {
        for (const Pixel& y : ys) {
          for (const Pixel& x : xs) {
            *next++ = {(((image * height.target) + y.target) * width.target) + x.target,
                       (((image * height.source) + y.source) * width.source) + x.source};
          }
        }
      }
    }
  }
  return regions;
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
