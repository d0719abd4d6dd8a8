#include "graph/gelu.h"

#include <numbers>

#include "graph/arithmetic.h"

namespace lockstep::graph {
namespace {

constexpr double kSqrtHalf = std::numbers::sqrt2 / 2;

}  // namespace

Value gelu_formula(const Value& x) { return 0.5 * x * (1 + erf(x * kSqrtHalf)); }

Value gelu_slope_formula(const Value& x) {
  const Value density = (kSqrtHalf * std::numbers::inv_sqrtpi) * exp(-0.5 * square(x));
  return 0.5 * (1 + erf(x * kSqrtHalf)) + x * density;
}

Value gelu(const Value& x) {
  return x.dtype() == DType::kF32 ? elementwise(Primitive::kGelu, {x}) : gelu_formula(x);
}

Value gelu_slope(const Value& x) {
  return x.dtype() == DType::kF32 ? elementwise(Primitive::kGeluSlope, {x}) : gelu_slope_formula(x);
}

}  // namespace lockstep::graph
