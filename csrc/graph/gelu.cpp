#include "graph/gelu.h"

#include <numbers>

#include "graph/arithmetic.h"

namespace lockstep::graph {
namespace {

constexpr double kSqrtHalf = std::numbers::sqrt2 / 2;

Value formula(const Value& x) { return 0.5 * x * (1 + erf(x * kSqrtHalf)); }

Value formula_of_slope(const Value& x) {
  const Value density = (kSqrtHalf * std::numbers::inv_sqrtpi) * exp(-0.5 * square(x));
  return 0.5 * (1 + erf(x * kSqrtHalf)) + x * density;
}

}  // namespace

Value gelu(const Value& x) {
  return x.dtype() == DType::kF32 ? elementwise(Primitive::kGelu, {x}) : formula(x);
}

Value gelu_slope(const Value& x) {
  return x.dtype() == DType::kF32 ? elementwise(Primitive::kGeluSlope, {x}) : formula_of_slope(x);
}

Function spell_out_gelus(const Function& function) {
  return rewrite(function, [](const Node& node, Values operands) -> Values {
    if (node.applies(Primitive::kGelu)) return {formula(operands.front())};
    if (node.applies(Primitive::kGeluSlope)) return {formula_of_slope(operands.front())};
    return rebuild(node, std::move(operands));
  });
}

}  // namespace lockstep::graph
