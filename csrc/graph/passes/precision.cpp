#include "graph/passes/precision.h"

#include "graph/builder.h"

namespace lockstep::graph {
namespace {

// What `value` was widened from, or nothing.
Value before_widening(const Value& value) {
  const Node& node = value.node();
  if (node.op == Op::kTranspose || node.op == Op::kReverse) {
    const Value source = before_widening(node.operands.front());
    if (!source) return {};
    return node.remake(value.shape().with(source.dtype()), {source});
  }
  const bool widens = node.op == Op::kElementwise &&
                      node.as<op::Elementwise>().primitive == Primitive::kConvert &&
                      value.dtype() == math_type(node.operands.front().dtype());
  return widens ? node.operands.front() : Value();
}

}  // namespace

Function narrow_products(const Function& function) {
  return rewrite(function, [](const Node& node, Values operands) {
    if (node.op == Op::kDot || node.op == Op::kConvolution) {
      Values narrow{before_widening(operands[0]), before_widening(operands[1])};
      if (narrow[0] && narrow[1] && narrow[0].dtype() == narrow[1].dtype())
        operands = std::move(narrow);
    }
    return rebuild(node, std::move(operands));
  });
}

}  // namespace lockstep::graph
