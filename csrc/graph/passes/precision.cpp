#include "graph/passes/precision.h"

#include "graph/arithmetic.h"

namespace lockstep::graph {
namespace {

bool is_product(const Node& node) { return node.op == Op::kDot || node.op == Op::kConvolution; }

bool is(const Node& node, Primitive primitive) {
  return node.op == Op::kElementwise && node.as<op::Elementwise>().primitive == primitive;
}

// What `value` was widened from, or nothing.
Value before_widening(const Value& value) {
  const Node& node = value.node();
  if (node.op == Op::kTranspose || node.op == Op::kReverse || node.op == Op::kReshape) {
    const Value source = before_widening(node.operands.front());
    if (!source) return {};
    return node.remake(value.shape().with(source.dtype()), {source});
  }
  const bool widens =
      is(node, Primitive::kConvert) && value.dtype() == math_type(node.operands.front().dtype());
  return widens ? node.operands.front() : Value();
}

// If `product` has Precision::kHigh, the copy asks for the fastest.
Value hastened(const Node& product, Shape shape, Values operands) {
  const auto remake = [&](auto attributes) {
    if (attributes.precision == Precision::kHigh) attributes.precision = Precision::kFastest;
    return Node::make(attributes, shape, std::move(operands));
  };
  return product.op == Op::kDot ? remake(product.as<op::Dot>())
                                : remake(product.as<op::Convolution>());
}

}  // namespace

Function narrow_products(const Function& function) {
  return rewrite(function, [](const Node& node, Values operands) {
    if (!is_product(node)) return rebuild(node, std::move(operands));
    const Values narrow{before_widening(operands[0]), before_widening(operands[1])};
    if (!narrow[0] || !narrow[1] || narrow[0].dtype() != narrow[1].dtype())
      return rebuild(node, std::move(operands));
    const DType dtype = narrow[0].dtype();
    const Shape shape = node.op == Op::kDot ? node.shape() : node.shape().with(dtype);
    // A TPU's fastest would round float16 to bfloat16.
    const Value product =
        dtype == DType::kBF16 ? hastened(node, shape, narrow) : node.remake(shape, narrow);
    return Values{convert(product, node.shape().dtype())};
  });
}

Function ask_for_fastest_products(const Function& function) {
  return rewrite(function, [](const Node& node, Values operands) {
    return is_product(node) ? Values{hastened(node, node.shape(), std::move(operands))}
                            : rebuild(node, std::move(operands));
  });
}

Function widen_roots(const Function& function) {
  return rewrite(function, [](const Node& node, Values operands) {
    if (!is(node, Primitive::kSqrt) || node.shape().dtype() != DType::kF32)
      return rebuild(node, std::move(operands));
    return Values{convert(sqrt(convert(operands.front(), DType::kF64)), DType::kF32)};
  });
}

}  // namespace lockstep::graph
