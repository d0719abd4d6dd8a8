#include "cpu/ops/aten_lowering.h"

namespace lockstep::cpu {

Ints channels_last_order(int64_t rank) {
  Ints order = graph::range(0, rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Ints order_of(const Tensor& x, Layout layout) {
  return layout == Layout::kChannelsLast ? channels_last_order(x.dim()) : graph::range(0, x.dim());
}

void call_aten(const c10::OperatorName& op, Arguments arguments, Outputs& out, Formats formats) {
  if (out.are_empty()) return;

  const auto layout_of = [&](const Tensor& x, bool is_weight) {
    if (!x.defined()) return Layout::kAbsent;
    require(x.numel() > 0, kNoElements);
    return x.dim() == 4 && !is_weight ? formats.images : Layout::kRowMajor;
  };

  Values operands;
  std::vector<Layout> operand_layouts;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].isTensor() || !arguments[i].toTensor().defined()) continue;
    const Tensor& x = arguments[i].toTensor();
    operand_layouts.push_back(layout_of(x, i == formats.weight_argument));
    const Value value = formats.is_wide ? to_math(tensor::read(x)) : tensor::read(x);
    operands.push_back(transpose(value, order_of(x, operand_layouts.back())));
  }
  std::vector<graph::Shape> shapes;
  std::vector<Layout> layouts;
  for (size_t i = 0; i < out.size(); ++i) {
    layouts.push_back(layout_of(out[i], i == formats.weight_output));
    if (out[i].defined()) {
      shapes.emplace_back(formats.is_wide ? math_type(out.dtype(i)) : out.dtype(i),
                          graph::pick(out[i].sizes(), order_of(out[i], layouts[i])));
    }
  }
  const Values results = custom_call(kAtenCall, std::move(operands), shapes,
                                     encode_aten_call(op, arguments, operand_layouts, layouts));
  auto result = results.begin();
  for (size_t i = 0; i < out.size(); ++i) {
    if (!out[i].defined()) continue;
    out.put(i, transpose(*result++, graph::inverse_permutation(order_of(out[i], layouts[i]))));
  }
}

}  // namespace lockstep::cpu
