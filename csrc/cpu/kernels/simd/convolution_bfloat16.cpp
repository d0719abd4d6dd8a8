// Dense convolution in bfloat16, by the code for float32 on pairs of numbers.

#include <memory>

#include "cpu/kernels/simd/convolution.h"
#include "cpu/kernels/simd/pairs.h"

#if LOCKSTEP_LANES == 16

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// A pair is two channels of a source's pixel. The panels hold all of them, so that a tile's sums
// are rounded once and need no memory.
void slide(const FloatCall& call, bool forward) {
  const auto [shape, weight, sources, targets] = Slide(call, forward);
  const int64_t depth = sources * shape.taps;
  const int64_t fitting = std::clamp(2 * Slider::kPanelsSize / depth / kPanelWidth * kPanelWidth,
                                     kPanelWidth, Slider::most_columns(shape));
  const Slider slider(call, shape, forward, even_block(targets, fitting, kPanelWidth));
  slider.for_each_task([&](const Slider::Task& task) {
    const Panels panels(depth, task.columns, Packing::kPairs);
    weight.from(0, task.column).pack(panels, sources);
    for (int64_t column = 0; column < task.columns; column += kPanelWidth) {
      const Target panel{panels.at(0, column), kPanelWidth};
      Pairs::down_columns(panel.read(), depth, std::min(kPanelWidth, task.columns - column), panel);
    }
    const int64_t next = task.column + task.columns;
    fetched_meanwhile().right = weight.from(0, next)
                                    .lookahead(sources, std::min(task.columns, targets - next))
                                    .spread_over(slider.turns_in(task, sources / 2));

    using Row = std::array<float, Slider::kMostColumns>;
    alignas(64) std::array<Row, kTileRows> sums{};
    alignas(64) Row bias{};
    if (call.operands.size() > 2) std::copy_n(call.in(2) + task.column, task.columns, bias.begin());
    auto* const target = call.out<BFloat16>(0) + task.column;
    const auto multiply_and_round = [&](Rows& rows, const Pixel* pixels,
                                        std::span<const Run> runs) {
      for (int64_t i = 0; i < rows.count; ++i) {
        rows.out[i] = sums[i].data();
        for (int64_t column = 0; column < task.columns; column += kNarrowLanes)
          __builtin_prefetch(target + (pixels[i].target * targets) + column, 1);
      }
      multiply(rows, runs, panels, false);
      for (int64_t i = 0; i < rows.count; ++i) {
        const auto total = [&](int64_t column) {
          return load(&sums[i][column]) + load(&bias[column]);
        };
        for (int64_t column = 0; column < task.columns; column += kNarrowLanes) {
          store_narrow(target + (pixels[i].target * targets) + column, task.columns - column,
                       rounded(total(column), total(column + kLanes)));
        }
      }
    };
    slider.for_each_tile(task, call.in(0), sources / 2, sources / 2, multiply_and_round);
  });
}

// Half as many images, in which a pair is the same element of two samples. So the taps can move
// over them by any number of pixels.
class PairedSamples {
 public:
  PairedSamples(const FloatCall& call, const Array& images)
      : dims_(graph::joined(graph::Ints{parts(images.dims[0], 2)}, images.dims.subspan(1))),
        pairs_(std::make_unique_for_overwrite<float[]>(graph::product(dims_))) {
    constexpr int64_t kPiece = 64 * kNarrowLanes;
    const int64_t size = images.size() / images.dims[0];
    const int64_t pieces = parts(size, kPiece);
    const MatrixOf<BFloat16> samples{reinterpret_cast<const BFloat16*>(images.data), size};
    call.for_each_row(dims_[0] * pieces, kPiece, [&](int64_t task) {
      const auto [pair, piece] = std::div(task, pieces);
      const int64_t end = std::min(size, (piece + 1) * kPiece);
      for (int64_t i = piece * kPiece; i < end; i += kNarrowLanes) {
        const auto vectors = paired_rows(samples.from(0, i), 2 * pair, images.dims[0], end - i);
        along(std::min(kNarrowLanes, end - i), [&](auto part) {
          part.put(&pairs_[(pair * size) + i], vectors[part.offset / kLanes]);
        });
      }
    });
  }

  Array array() const {
    return {reinterpret_cast<std::byte*>(pairs_.get()), graph::DType::kF32, dims_};
  }

 private:
  graph::Ints dims_;
  std::unique_ptr<float[]> pairs_;
};

}  // namespace

void convolution_bfloat16(const FloatCall& call) { slide(call, true); }

void convolution_input_gradient_bfloat16(const FloatCall& call) { slide(call, false); }

void convolution_weight_gradient_bfloat16(const FloatCall& call) {
  const PairedSamples grad(call, call.operands[0]);
  const PairedSamples input(call, call.operands[1]);
  const std::array operands{grad.array(), input.array()};
  weight_gradient({{operands, call.results, call.parameters, call.caller}}, Packing::kPairs);
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA

#endif
