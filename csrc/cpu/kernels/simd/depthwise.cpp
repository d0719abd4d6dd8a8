// Convolution in which each channel has a filter of its own.

#include "cpu/kernels/simd/depthwise_walk.h"
#include "cpu/kernels/simd/sum.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// Calls `visit` with each run, and its number of taps as a constant.
template <class Visit>
[[gnu::always_inline]] inline void for_each_run(std::span<const PlacedRun> all,
                                                const Visit& visit) {
  static_assert(kMostTaps == 4);
  for (const PlacedRun& run : all) {
    switch (run.taps) {
      case 1: visit.template operator()<1>(run); break;
      case 2: visit.template operator()<2>(run); break;
      case 3: visit.template operator()<3>(run); break;
      default: visit.template operator()<4>(run);
    }
  }
}

// Calls `visit` with each pixel and tap that have a source, and that source.
template <int64_t kPixels, int64_t kTaps, class Visit>
[[gnu::always_inline]] inline void for_each_term(auto part, const PlacedRun& run,
                                                 const Visit& visit) {
#pragma GCC unroll 16
  for (int64_t i = 0; i < kPixels + kTaps - 1; ++i) {
    if (run.sources[i] == nullptr) [[unlikely]]
      continue;
    const Vector x = part.get(run.sources[i]);
#pragma GCC unroll 4
    for (int64_t tap = 0; tap < kTaps; ++tap) {
      if (tap <= i && i - tap < kPixels) visit(i - tap, tap, x);
    }
  }
}

template <int64_t kPixels>
struct SlideTile {
  static void compute(PlacedTile tile, const float* weight, float* targets) {
    const LineTile line = tile.along_line;
    tile.for_each_part([&](auto part) __attribute__((always_inline)) {
      Vector sums[kPixels] = {};
      for_each_run(
          tile.runs, [&]<int64_t kTaps>(const PlacedRun& run) __attribute__((always_inline)) {
            Vector factors[kTaps];
#pragma GCC unroll 4
            for (int64_t i = 0; i < kTaps; ++i)
              factors[i] = part.get(weight + run.first_tap + (i * line.tap_step));
            for_each_term<kPixels, kTaps>(part, run, [&](int64_t pixel, int64_t tap, Vector x) {
              sums[pixel] += factors[tap] * x;
            });
          });
#pragma GCC unroll 8
      for (int64_t i = 0; i < kPixels; ++i)
        part.put(targets + tile.first_target + (i * line.target_step), sums[i]);
    });
  }
};

template <int64_t kPixels>
struct SumTile {
  static void compute(PlacedTile tile, const float* targets, float* totals) {
    const LineTile line = tile.along_line;
    tile.for_each_part([&](auto part) __attribute__((always_inline)) {
      Vector grads[kPixels];
#pragma GCC unroll 8
      for (int64_t i = 0; i < kPixels; ++i)
        grads[i] = part.get(targets + tile.first_target + (i * line.target_step));
      for_each_run(tile.runs, [&]<int64_t kTaps>(
                                  const PlacedRun& run) __attribute__((always_inline)) {
        Vector sums[kTaps] = {};
        for_each_term<kPixels, kTaps>(part, run, [&](int64_t pixel, int64_t tap, Vector x) {
          sums[tap] += grads[pixel] * x;
        });
        float* total = totals + run.first_tap;
#pragma GCC unroll 4
        for (int64_t i = 0; i < kTaps; ++i)
          part.put(total + (i * line.tap_step), part.get(total + (i * line.tap_step)) + sums[i]);
      });
    });
  }
};

template <template <int64_t> class Kernel>
auto kernel_for(const PlacedTile& tile) {
  static constexpr auto kAll = []<size_t... I>(std::index_sequence<I...>) {
    return std::array{&Kernel<I + 1>::compute...};
  }(std::make_index_sequence<kMostPixels>());
  return kAll[tile.along_line.pixels - 1];
}

// Tiles run along x, so a signal that lies along another axis is taken for one that does too.
Geometry geometry_of(const FloatCall& call, const Array& input, const Array& weight,
                     const Array& output) {
  Geometry shape(call, input, window_between(weight), output);
  for (Axis* outer : {&shape.y, &shape.z}) {
    if (shape.x.is_point()) std::swap(shape.x, *outer);
  }
  return shape;
}

void slide(const FloatCall& call, const Geometry& shape, bool forward) {
  const LineTiles tiles(shape.x, shape.inputs, forward);
  const int64_t channels = shape.inputs;
  const int64_t width = tiles.widest();
  std::vector<float> repeated(width > channels ? shape.taps * width : 0);
  for (int64_t i = 0; i < std::ssize(repeated); ++i)
    repeated[i] = call.in(1)[(i / width * channels) + (i % channels)];
  const float* const weight = repeated.empty() ? call.in(1) : repeated.data();
  walk_through(call, shape, tiles, call.in(0), call.out(0),
               [&](int64_t /*share*/, const PlacedTile& tile) {
                 kernel_for<SlideTile>(tile)(tile, weight, call.out(0));
               });
}

}  // namespace

void depthwise(const FloatCall& call) {
  slide(call, geometry_of(call, call.operands[0], call.operands[1], call.results[0]), true);
}

void depthwise_input_gradient(const FloatCall& call) {
  slide(call, geometry_of(call, call.results[0], call.operands[1], call.operands[0]), false);
}

void depthwise_weight_gradient(const FloatCall& call) {
  const Geometry shape = geometry_of(call, call.operands[1], call.results[0], call.operands[0]);
  const LineTiles tiles(shape.x, shape.inputs, true);
  const int64_t channels = shape.inputs;
  std::vector<float> sums(shape.taps * tiles.widest());
  std::vector<float> shares(share_count(shape) * sums.size());
  walk_through(call, shape, tiles, call.in(1), call.in(0),
               [&](int64_t share, const PlacedTile& tile) {
                 kernel_for<SumTile>(tile)(tile, call.in(0), &shares[share * sums.size()]);
               });
  add_up(shares, sums);
  std::fill_n(call.out(0), call.results[0].size(), 0);
  for (int64_t first = 0; first < std::ssize(sums); first += channels) {
    float* const of_tap = call.out(0) + (first / tiles.widest() * channels);
    std::transform(of_tap, of_tap + channels, &sums[first], of_tap, std::plus<>());
  }
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
