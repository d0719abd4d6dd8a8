#include "graph/passes/precision.h"

#include "graph/arithmetic.h"

namespace lockstep::graph {
namespace {

bool is_product(const Node& node) { return node.op == Op::kDot || node.op == Op::kConvolution; }

// What `value` was widened from, or nothing.
Value before_widening(const Value& value) {
  const Node& node = value.node();
  if (node.op == Op::kTranspose || node.op == Op::kReverse || node.op == Op::kReshape ||
      node.op == Op::kBroadcast) {
    const Value source = before_widening(node.operands.front());
    if (!source) return {};
    return node.remake(value.shape().with(source.dtype()), {source});
  }
  const bool widens = node.applies(Primitive::kConvert) &&
                      value.dtype() == math_type(node.operands.front().dtype());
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

// Whether nothing else would have the product within `x` computed a second time.
bool is_read_once(const Value& x) {
  return x.result().references == 1 &&
         (!x.node().applies(Primitive::kAdd) || x.node().operands[0].result().references == 1);
}

// The library adds no other term before it rounds.
bool is_bias(const Value& x) {
  const Node& node = x.node();
  return node.op == Op::kBroadcast && x.rank() == 2 && node.operands[0].dims() == Ints{x.dim(1)};
}

// Nothing, unless `wide` is a matrix product of factors in `dtype`, or its sum with such a bias.
Value narrow_result(const Value& wide, DType dtype) {
  const Node& node = wide.node();
  const Shape shape = wide.shape().with(dtype);
  if (node.op == Op::kDot && node.operands[0].dtype() == dtype)
    return node.remake(shape, {node.operands[0], node.operands[1]});
  if (!node.applies(Primitive::kAdd) || node.operands[0].node().op != Op::kDot ||
      !is_bias(node.operands[1]))
    return {};
  const Value product = narrow_result(node.operands[0], dtype);
  const Value bias = before_widening(node.operands[1]);
  return product && bias && bias.dtype() == dtype ? node.remake(shape, {product, bias}) : Value();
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

Function narrow_results(const Function& function) {
  return rewrite(function, [](const Node& node, Values operands) {
    if (node.applies(Primitive::kConvert) && is_read_once(node.operands.front())) {
      if (Value result = narrow_result(operands.front(), node.shape().dtype()))
        return Values{result};
    }
    return rebuild(node, std::move(operands));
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
    if (!node.applies(Primitive::kSqrt) || node.shape().dtype() != DType::kF32)
      return rebuild(node, std::move(operands));
    return Values{convert(sqrt(convert(operands.front(), DType::kF64)), DType::kF32)};
  });
}

}  // namespace lockstep::graph
