#include "graph/passes/layout.h"

#include <algorithm>
#include <unordered_set>

#include "graph/builder.h"

namespace lockstep::graph {
namespace {

// The permutation of the transpose that produced `value`, if one did.
Ints permutation_of(const Value& value) {
  if (value.node().op != Op::kTranspose) return range(0, value.rank());
  const IntSpan permutation = value.node().as<op::Transpose>().permutation;
  return {permutation.begin(), permutation.end()};
}

Value untransposed(const Value& value) {
  return value.node().op == Op::kTranspose ? value.node().operands.front() : value;
}

Value folded_transpose(const Value& value, IntSpan permutation) {
  return transpose(untransposed(value), pick(permutation_of(value), permutation));
}

class Sinker {
 public:
  Values operator()(const Node& node, Values operands) {
    switch (node.op) {
      case Op::kTranspose:
        return {folded_transpose(operands.front(), node.as<op::Transpose>().permutation)};
      case Op::kElementwise:
      case Op::kCompare: return {sink_past_elementwise(node, std::move(operands))};
      case Op::kReduce: return {sink_past_reduce(node, operands)};
      default: return rebuild(node, std::move(operands));
    }
  }

 private:
  bool is_anchored(const Value& value) const {
    return value.node().op == Op::kParameter || anchored_.contains(&value.node());
  }

  Value sink_past_elementwise(const Node& node, Values operands) {
    const bool anchored = std::ranges::any_of(
        operands, [&](const Value& operand) { return operand.rank() > 0 && is_anchored(operand); });
    const auto leader = std::ranges::find_if(
        operands, [](const Value& operand) { return operand.node().op == Op::kTranspose; });
    if (anchored || leader == operands.end()) {
      Value result = rebuild(node, std::move(operands)).front();
      if (anchored) {
        anchored_.insert(&result.node());
        kept_alive_.push_back(result);
      }
      return result;
    }
    const Ints permutation = permutation_of(*leader);
    const Ints inverse = inverse_permutation(permutation);
    for (Value& operand : operands) {
      if (operand.rank() > 0) operand = folded_transpose(operand, inverse);
    }
    const Shape shape = node.shape();
    return transpose(node.remake({shape.dtype(), pick(shape.dims(), inverse)}, std::move(operands)),
                     permutation);
  }

  static Value sink_past_reduce(const Node& node, const Values& operands) {
    const auto [combiner, dims] = node.as<op::Reduce>();
    const Value source = untransposed(operands[0]);
    const Ints permutation = permutation_of(operands[0]);
    Ints reduced = pick(permutation, dims);
    std::ranges::sort(reduced);
    const Ints kept = other_dims(source.rank(), reduced);
    Ints order = pick(permutation, other_dims(source.rank(), dims));
    for (int64_t& dim : order) dim = std::ranges::find(kept, dim) - kept.begin();
    return transpose(Node::make(op::Reduce{combiner, reduced},
                                {source.dtype(), pick(source.dims(), kept)}, {source, operands[1]}),
                     order);
  }

  // Elementwise functions of a parameter. They keep its layout, so that a weight is updated in
  // place whatever the layout of its gradient.
  std::unordered_set<const Node*> anchored_;
  Values kept_alive_;
};

}  // namespace

Function sink_transposes(const Function& function) { return rewrite(function, Sinker()); }

}  // namespace lockstep::graph
