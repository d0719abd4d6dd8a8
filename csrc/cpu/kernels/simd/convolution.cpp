// Convolution as matrix products whose left rows are read from the images where they lie. Taps
// that fall on the padding are skipped, and weights are never kept in another layout.

#include "cpu/kernels/simd/convolution.h"

#include <numeric>

#include "cpu/kernels/simd/winograd.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// A few targets, such as a picture's colours, would not fill a vector. So that runs along the
// sources.
template <int64_t kTargets>
void slide_to_few(const FloatCall& call, const Geometry& shape, const Weight& weight) {
  constexpr int64_t kRows = kTileRows / 2;
  const int64_t sources = call.operands[0].dims.back();
  const int64_t target_stride = pixel_stride(call.results[0]);
  const int64_t depth = sources * shape.taps;
  std::vector<float> filters(kTargets * depth);
  for (int64_t i = 0; i < kTargets * sources; ++i) {
    const auto [target, source] = std::div(i, sources);
    for (int64_t tap = 0; tap < shape.taps; ++tap)
      filters[(target * depth) + (tap * sources) + source] = weight.from(source, target).data[tap];
  }
  const auto add_up_tile = [&](const Rows& rows, const Pixel* pixels, std::span<const Run> runs) {
    for (int64_t first = 0; first < rows.count; first += kRows) {
      std::array<std::array<Vector, kTargets>, kRows> sums{};
      for (const Run& run : runs) {
        along(run.length, [&](auto part) __attribute__((always_inline)) {
#pragma GCC unroll 4
          for (int64_t row = 0; row < kRows; ++row) {
            const Vector x = part.get(rows.left[std::min(first + row, rows.count - 1)] + run.left);
#pragma GCC unroll 4
            for (int64_t i = 0; i < kTargets; ++i)
              sums[row][i] += x * part.get(&filters[(i * depth) + run.right]);
          }
        });
      }
#pragma GCC unroll 16
      for (int64_t i = 0; i < kRows * kTargets; ++i) {
        if (const int64_t row = first + (i / kTargets); row < rows.count)
          call.out(0)[(pixels[row].target * target_stride) + (i % kTargets)] =
              across(sums[i / kTargets][i % kTargets], std::plus<>());
      }
    }
  };
  const Slider slider(call, shape, weight.is_forward, kPanelWidth);
  slider.for_each_task([&](const Slider::Task& task) {
    slider.for_each_tile(task, call.in(0), pixel_stride(call.operands[0]), sources, add_up_tile);
  });
}

void slide(const FloatCall& call, bool forward) {
  const auto [shape, weight, sources, targets] = Slide(call, forward);
  if (shape.is_product()) {
    multiply_operands(call, {shape.output_pixels(), targets},
                      {sources, graph::Ints{sources, 1},
                       forward ? graph::Ints{1, sources} : graph::Ints{targets, 1}});
    return;
  }
  if (suits_winograd(shape) && slide_by_winograd(call, shape, weight)) return;
  constexpr std::array kToFew{slide_to_few<1>, slide_to_few<2>, slide_to_few<3>, slide_to_few<4>};
  if (targets <= std::ssize(kToFew) && sources >= kLine) {
    kToFew[targets - 1](call, shape, weight);
    return;
  }
  const int64_t width = even_block(targets, Slider::most_columns(shape), kPanelWidth);
  // It decides the order of the sums, and so must not depend on the threads.
  const int64_t depth = even_block(sources, parts(Slider::kPanelsSize, width * shape.taps));
  const int64_t target_stride = pixel_stride(call.results[0]);
  const Slider slider(call, shape, forward, width);
  slider.for_each_task([&](const Slider::Task& task) {
    for (int64_t channel = 0; channel < sources; channel += depth) {
      const int64_t count = std::min(depth, sources - channel);
      const Panels panels(count * shape.taps, task.columns);
      weight.from(channel, task.column).pack(panels, count);
      const int64_t next = std::min(depth, sources - channel - count);
      fetched_meanwhile().right = weight.from(channel + count, task.column)
                                      .lookahead(next, task.columns)
                                      .spread_over(slider.turns_in(task, count));
      float* const target = call.out(0) + task.column;
      slider.for_each_tile(task, call.in(0) + channel, pixel_stride(call.operands[0]), count,
                           [&](Rows& rows, const Pixel* pixels, std::span<const Run> runs) {
                             for (int64_t i = 0; i < rows.count; ++i)
                               rows.out[i] = target + (pixels[i].target * target_stride);
                             multiply(rows, runs, panels, channel > 0);
                           });
    }
  });
}

}  // namespace

void multiply_operands(const FloatCall& call, const graph::Ints& dims,
                       const MatmulParameters& how) {
  const Array product{call.results[0].data, graph::DType::kF32, dims};
  matmul({{call.operands, {&product, 1}, how.encode(), call.caller}});
}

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
  if (taps == 1) {
    panels.put_rows(data, stride);
    return;
  }
  for (int64_t source = 0; source < sources; ++source) {
    panels.put_columns(data + (source * stride), taps, taps,
                       [&](int64_t tap) { return (tap * sources) + source; });
  }
}

Slider::Slider(const FloatCall& call, const Geometry& shape, bool forward, int64_t width)
    : call_(call),
      regions_(find_regions(shape, forward)),
      threads_(thread_count(call, shape)),
      width_(width) {
  const int64_t targets = call.results[0].dims.back();
  // Threads that share columns each pack all their weights, which only many pixels repay.
  if (shape.output_pixels() < 2 * width * shape.taps && parts(targets, width) % threads_ != 0)
    width_ = round_up(parts(targets, round_up(parts(targets, width), threads_)), kPanelWidth);
  across_ = parts(targets, width_);
  down_ = threads_ / (targets % width_ == 0 ? std::gcd(threads_, across_) : 1);
}

void convolution(const FloatCall& call) { slide(call, true); }

void convolution_input_gradient(const FloatCall& call) { slide(call, false); }

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
