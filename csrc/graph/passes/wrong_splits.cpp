#include "graph/passes/wrong_splits.h"

#include <algorithm>
#include <limits>

#include "graph/arithmetic.h"
#include "graph/passes/per_device.h"

namespace lockstep::graph {
namespace {

Value keeping_nan(const Node& reduction, const Values& operands) {
  const auto [combiner, dims] = reduction.as<op::Reduce>();
  Value result = rebuild(reduction, operands).front();
  if (!is_float(result.dtype()) || (combiner != Combiner::kMax && combiner != Combiner::kMin))
    return result;
  return select(reduce(Combiner::kMax, is_nan(operands.front()), dims),
                std::numeric_limits<double>::quiet_NaN(), result);
}

bool is_convolution(const Node& node) { return node.op == Op::kConvolution; }

Values resized(const Node& node, Values operands, std::span<const Shape> shapes) {
  return Node::restore(node.op, node.words(), shapes, std::move(operands));
}

}  // namespace

Function avoid_wrong_splits(const Function& function, int64_t devices) {
  const Function by_sample = call_per_device(function, devices, {nullptr, resized, is_convolution});
  const TilingGuesser guesser(by_sample, devices);
  return rewrite(by_sample, [&](const Node& node, Values operands) {
    const auto is_local = [&](const Value& operand) { return is_manual(guesser.tiling(operand)); };
    if (std::ranges::any_of(node.operands, is_local)) return rebuild(node, std::move(operands));
    if (node.op == Op::kReduce) return Values{keeping_nan(node, operands)};
    const bool scatters_wrongly =
        node.op == Op::kScatter &&
        node.as<op::Scatter>().combiner.value_or(Combiner::kSum) != Combiner::kSum;
    if (!is_convolution(node) && !scatters_wrongly) return rebuild(node, std::move(operands));
    for (Value& operand : operands) operand = tile(operand, nullptr);
    return Values{tile(rebuild(node, std::move(operands)).front(), nullptr)};
  });
}

}  // namespace lockstep::graph
