#include "cpu/ops/aten_lowering.h"

namespace lockstep::cpu {
namespace {

Ints order_of(int64_t rank, Layout layout) {
  return layout == Layout::kChannelsLast ? channels_last_order(rank) : graph::range(0, rank);
}

}  // namespace

Ints channels_last_order(int64_t rank) {
  Ints order = graph::range(0, rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Value to_layout(const Value& x, Layout layout) { return transpose(x, order_of(x.rank(), layout)); }

Ints to_layout(graph::IntSpan dims, Layout layout) {
  return graph::pick(dims, order_of(std::ssize(dims), layout));
}

Value from_layout(const Value& x, Layout layout) {
  return transpose(x, graph::inverse_permutation(order_of(x.rank(), layout)));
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
    operands.push_back(to_layout(value, operand_layouts.back()));
  }
  std::vector<graph::Shape> shapes;
  std::vector<Layout> layouts;
  for (size_t i = 0; i < out.size(); ++i) {
    layouts.push_back(layout_of(out[i], i == formats.weight_output));
    if (out[i].defined()) {
      shapes.emplace_back(formats.is_wide ? math_type(out.dtype(i)) : out.dtype(i),
                          to_layout(out[i].sizes(), layouts[i]));
    }
  }
  const Values results = custom_call(kAtenCall, std::move(operands), shapes,
                                     encode_aten_call(op, arguments, operand_layouts, layouts));
  auto result = results.begin();
  for (size_t i = 0; i < out.size(); ++i) {
    if (out[i].defined()) out.put(i, from_layout(*result++, layouts[i]));
  }
}

}  // namespace lockstep::cpu
