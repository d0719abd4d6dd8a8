#include "graph/passes/rounding.h"

#include <bit>
#include <map>
#include <unordered_map>

#include "graph/arithmetic.h"

namespace lockstep::graph {
namespace {

// What the compiler can tell of a value's making, even through ops that only move or choose it.
using Origins = unsigned;
constexpr Origins kOpaque = 0;
// It is, or may be, a constant.
constexpr Origins kKnown = 1;
constexpr Origins kProduct = 2;
constexpr Origins kQuotient = 4;
// A function that has identities, such as exp, or whose expansion may end in any arithmetic.
constexpr Origins kFunction = 8;
constexpr Origins kAnyOrigin = kKnown | kProduct | kQuotient | kFunction;

bool is_inexact(const Value& x) { return is_float(real_type(x.dtype())); }

bool only_chooses(Primitive primitive) {
  using enum Primitive;
  switch (primitive) {
    case kAbs:
    case kComplex:
    case kConvert:
    case kImag:
    case kMax:
    case kMin:
    case kNegate:
    case kReal:
    case kSelect: return true;
    default: return false;
  }
}

bool makes_whole(Primitive primitive) {
  return primitive == Primitive::kCeil || primitive == Primitive::kFloor ||
         primitive == Primitive::kRound;
}

// The origins of an operand that the compiler might merge with `primitive`.
Origins risks_of(Primitive primitive) {
  using enum Primitive;
  if (only_chooses(primitive) || makes_whole(primitive)) return kOpaque;
  if (primitive == kMultiply) return kKnown | kFunction;
  if (primitive == kDivide) return kAnyOrigin & ~kProduct;
  if (primitive == kAdd || primitive == kSubtract) return kAnyOrigin & ~kQuotient;
  return kAnyOrigin;
}

Origins risks_of(const Node& node, size_t operand) {
  constexpr Origins kOfTerms = kProduct | kFunction;
  switch (node.op) {
    case Op::kElementwise: return risks_of(node.as<op::Elementwise>().primitive);
    case Op::kReduce:
      return operand == 0 && node.as<op::Reduce>().combiner == Combiner::kSum ? kOfTerms : kOpaque;
    case Op::kScatter:
      return operand == 2 && node.as<op::Scatter>().combiner == Combiner::kSum ? kOfTerms : kOpaque;
    default: return kOpaque;
  }
}

Origins origin_of_elementwise(const Node& node, Origins of_operands) {
  using enum Primitive;
  const Primitive primitive = node.as<op::Elementwise>().primitive;
  const bool rounds = primitive == kConvert &&
                      byte_size(node.shape().dtype()) < byte_size(node.operands[0].dtype());
  if (rounds || makes_whole(primitive)) return of_operands & kKnown;
  if (only_chooses(primitive)) return of_operands;
  if (primitive == kMultiply) return kProduct;
  if (primitive == kDivide) return kQuotient;
  return primitive == kAdd || primitive == kSubtract ? kOpaque : kFunction;
}

// `of_operands` joins those of the inexact operands, and is kKnown if there are none.
Origins origin_of(const Node& node, Origins of_operands) {
  switch (node.op) {
    case Op::kScalar:
    case Op::kCustomCall:
    case Op::kPluginCall:
    case Op::kCollective:
    case Op::kConvolution:
    case Op::kCholesky:
    case Op::kSolveTriangular:
    case Op::kFft: return kOpaque;
    case Op::kElementwise: return origin_of_elementwise(node, of_operands);
    // One over a single element is its operand.
    case Op::kReduce: return of_operands | kFunction;
    case Op::kDot: {
      const bool is_product = node.operands[0].dim(node.as<op::Dot>().left_dim) == 1;
      return (of_operands & kKnown) | (is_product ? kProduct : kOpaque);
    }
    default: return of_operands;
  }
}

// XLA's stops short of 1, so that gelu(-1e6) would be -0.09.
Value saturating_erf(const Value& x) {
  const double limit = x.dtype() == DType::kF64 ? 6 : 4;
  return select(x > limit, 1, select(x < -limit, -1, erf(x)));
}

class Sealer {
 public:
  Values rewrite_node(const Node& node, Values operands) {
    std::optional<Origins> of_operands;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!is_inexact(operands[i])) continue;
      const Origins origins = origins_[&node.operands[i].result()];
      const bool is_at_risk = (origins & risks_of(node, i)) != 0;
      if (is_at_risk) operands[i] = sealed(node.operands[i], operands[i]);
      const bool is_neutral = node.op == Op::kReduce && i == 1;
      if (!is_neutral) of_operands = of_operands.value_or(kOpaque) | origins;
    }
    for (const Result& result : node.results())
      origins_[&result] = origin_of(node, of_operands.value_or(kKnown));
    if (node.applies(Primitive::kErf)) return {saturating_erf(operands.front())};
    return rebuild(node, std::move(operands));
  }

  Values hidden_numbers() const {
    Values all;
    for (const auto& [bits, value] : hidden_) all.push_back(value);
    return all;
  }

 private:
  // Fusing this product into a sum changes nothing, since it is exact.
  Value sealed(const Value& original, const Value& x) {
    Value& known = sealed_[&original.result()];
    if (known) return known;
    const Node& node = x.node().op == Op::kBroadcast ? x.node().operands.front().node() : x.node();
    if (node.op == Op::kConstant) {
      const auto number = std::bit_cast<double>(node.as<op::Constant>().word);
      return known = broadcast(hidden(x.dtype(), number), x.dims());
    }
    const DType part = real_type(x.dtype());
    const Value one = convert(hidden(math_type(part), 1), part);
    return known = is_complex(x.dtype()) ? complex(real(x) * one, imag(x) * one) : x * one;
  }

  Value hidden(DType dtype, double number) {
    const uint64_t bits = dtype == DType::kF64
                              ? std::bit_cast<uint64_t>(number)
                              : std::bit_cast<uint32_t>(static_cast<float>(number));
    Value& value = hidden_[{dtype, bits}];
    if (!value) value = scalar(dtype, bits);
    return value;
  }

  std::map<std::pair<DType, uint64_t>, Value> hidden_;
  // These two are by the results of the function as it was given.
  std::unordered_map<const Result*, Origins> origins_;
  std::unordered_map<const Result*, Value> sealed_;
};

}  // namespace

Function keep_roundings(const Function& function) {
  Sealer sealer;
  Function result = rewrite(function, std::bind_front(&Sealer::rewrite_node, &sealer));
  for (const Value& number : sealer.hidden_numbers()) result.scalars.push_back(number);
  return result;
}

}  // namespace lockstep::graph
