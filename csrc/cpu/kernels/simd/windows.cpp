#include "cpu/kernels/simd/windows.h"

#include <map>

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

std::vector<Region> sort_by_pattern(const Axis& axis, bool forward) {
  std::map<Pattern, std::vector<Pixel>> groups;
  // Away from both ends, the patterns repeat.
  const Pixel period = forward ? Pixel{1, axis.stride} : Pixel{axis.stride, 1};
  const int64_t reach = (axis.taps - 1) * axis.dilation;
  const auto is_inner = [&](int64_t target) {
    const int64_t start =
        forward ? (target * axis.stride) - axis.padding : target + axis.padding - reach;
    return target >= 0 && start >= 0 &&
           start + reach < (forward ? axis.input : axis.output * axis.stride);
  };
  struct Earlier {
    std::vector<Pixel>* group;
    int64_t source;
  };
  const int64_t targets = axis.targets(forward);
  std::vector<Earlier> in_last_period(std::min(period.target, targets));
  Pattern pattern;
  for (int64_t target = 0, phase = 0; target < targets; ++target) {
    Earlier& earlier = in_last_period[phase];
    if (++phase == period.target) phase = 0;
    if (is_inner(target) && is_inner(target - period.target)) {
      earlier.source += period.source;
      earlier.group->push_back({target, earlier.source});
      continue;
    }
    pattern.clear();
    int64_t first = 0;
    for (int64_t tap = 0; tap < axis.taps; ++tap) {
      const int64_t source = axis.source_at(forward, target, tap);
      if (source < 0) continue;
      if (pattern.empty()) first = source;
      pattern.emplace_back(tap, source - first);
    }
    earlier = {&groups[pattern], first};
    earlier.group->push_back({target, first});
  }
  std::vector<Region> regions;
  regions.reserve(groups.size());
  for (auto& [taps, pixels] : groups) regions.push_back({taps, std::move(pixels)});
  return regions;
}

// The regions of one more dim, within each pixel of those that are `outer`.
std::vector<Region> extended(const std::vector<Region>& outer, const Axis& axis, bool forward) {
  const Pixel length{axis.targets(forward), axis.sources(forward)};
  const std::vector<Region> inner = sort_by_pattern(axis, forward);
  std::vector<Region> regions;
  for (const Region& around : outer) {
    for (const Region& within : inner) {
      Region& region = regions.emplace_back();
      for (const auto& [outer_tap, outer_offset] : around.pattern) {
        for (const auto& [tap, offset] : within.pattern)
          region.pattern.emplace_back((outer_tap * axis.taps) + tap,
                                      (outer_offset * length.source) + offset);
      }
      region.pixels.resize(around.pixels.size() * within.pixels.size());
      auto next = region.pixels.begin();
      for (const Pixel& line : around.pixels) {
        for (const Pixel& each : within.pixels)
          *next++ = {(line.target * length.target) + each.target,
                     (line.source * length.source) + each.source};
      }
    }
  }
  return regions;
}

}  // namespace

Geometry::Geometry(const ConvolutionParameters& given, const Array& input, graph::IntSpan window,
                   const Array& output)
    : batch(input.dims[0]),
      inputs(input.dims.back()),
      outputs(output.dims.back()),
      taps(graph::product(window)),
      input_stride(pixel_stride(input)),
      output_stride(pixel_stride(output)) {
  const auto axis = [&](size_t from_end, const ConvolutionParameters::Steps& steps) -> Axis {
    if (from_end > window.size()) return {1, 1, 1, 1, 0, 1};
    const size_t dim = window.size() - from_end;
    return {input.dims[dim + 1], output.dims[dim + 1], window[dim],
            steps.stride,        steps.padding,        steps.dilation};
  };
  z = axis(3, given.z);
  y = axis(2, given.y);
  x = axis(1, given.x);
  if (z.taps == 1 && z.stride == 1 && z.padding == 0 && z.input == z.output) {
    batch *= z.input;
    z.input = z.output = 1;
  }
}

std::vector<Region> find_regions(const Geometry& shape, bool forward) {
  std::vector<Region> regions{{{{0, 0}}, {}}};
  for (int64_t sample = 0; sample < shape.batch; ++sample)
    regions[0].pixels.push_back({sample, sample});
  for (const Axis& axis : {shape.z, shape.y, shape.x}) {
    if (!axis.is_point()) regions = extended(regions, axis, forward);
  }
  return regions;
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
