#include "graph/passes/spelling.h"

#include "graph/arithmetic.h"
#include "graph/gelu.h"
#include "graph/view_positions.h"

namespace lockstep::graph {
namespace {

Value as_parts(const Value& vector) { return stack_last({real(vector), imag(vector)}); }

Value as_numbers(const Value& pairs) {
  return flatten(complex(narrow(pairs, 1, 0, 1), narrow(pairs, 1, 1, 1)));
}

Value magnitude(const Value& x) {
  const Value infinity = highest(real_type(x.dtype()));
  return select((abs(real(x)) == infinity) | (abs(imag(x)) == infinity), infinity, abs(x));
}

}  // namespace

Function spell_out(const Function& function) {
  return rewrite(function, [](const Node& node, Values operands) -> Values {
    if (node.op == Op::kStrided) {
      return {
          gather_strided(operands[0], operands[1], node.as<op::Strided>(), node.shape().dims())};
    }
    if (node.applies(Primitive::kGelu)) return {gelu_formula(operands.front())};
    if (node.applies(Primitive::kGeluSlope)) return {gelu_slope_formula(operands.front())};
    const bool takes_complex = !operands.empty() && is_complex(operands.front().dtype());
    if (node.op == Op::kBitcast && takes_complex) return {as_parts(operands.front())};
    if (node.op == Op::kBitcast && is_complex(node.shape().dtype()))
      return {as_numbers(operands.front())};
    if (takes_complex && node.applies(Primitive::kAbs)) return {magnitude(operands.front())};
    return rebuild(node, std::move(operands));
  });
}

}  // namespace lockstep::graph
