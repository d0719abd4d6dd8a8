#include "graph/arithmetic.h"

#include <limits>

namespace lockstep::graph {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Shape common_shape(std::span<const Value> operands) {
  Shape shape = operands.front().shape();
  for (const Value& operand : operands.subspan(1)) {
    if (operand.shape() == shape) continue;
    expect(operand.dtype() == shape.dtype() && (operand.rank() == 0 || shape.rank() == 0),
           "elementwise operands agree", {shape, operand.shape()});
    if (operand.rank() > 0) shape = operand.shape();
  }
  return shape;
}

Value retyping(Primitive primitive, DType dtype, Values operands) {
  const Shape shape = common_shape(operands).with(dtype);
  return Node::make(op::Elementwise{primitive}, shape, std::move(operands));
}

}  // namespace

Value elementwise(Primitive primitive, Values operands) {
  const DType dtype = operands.front().dtype();
  return retyping(primitive, dtype, std::move(operands));
}

Value compare(Direction direction, const Value& a, const Value& b) {
  Values operands{a, b};
  const Shape shape = common_shape(operands).with(DType::kBool);
  return Node::make(op::Compare{direction}, shape, std::move(operands));
}

Value select(const Value& condition, const Value& if_true, const Value& if_false) {
  Values operands{condition, if_true, if_false};
  Shape shape = common_shape(std::span(operands).subspan(1));
  if (shape.rank() == 0) shape = condition.shape().with(shape.dtype());
  expect(condition.dtype() == DType::kBool &&
             (condition.rank() == 0 || condition.dims() == shape.dims()),
         "select has a matching boolean condition", {condition.shape(), shape});
  return Node::make(op::Elementwise{Primitive::kSelect}, shape, std::move(operands));
}

Value convert(const Value& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (dtype == DType::kBool) return x != 0;
  Value source = is_complex(dtype) ? x : real(x);
  // XLA saturates where the processor, and so eager, wraps around: -1.0 must become 255 in u8.
  if (is_float(source.dtype()) && is_integer(dtype) && byte_size(dtype) < 4) {
    source = retyping(Primitive::kConvert, DType::kI32, {source});
  }
  return source.dtype() == dtype ? source : retyping(Primitive::kConvert, dtype, {source});
}

Value lowest(DType dtype) {
  if (is_float(dtype)) return constant(dtype, -kInfinity);
  const int64_t unused_bits = 64 - (8 * byte_size(dtype));
  return integer_constant(
      dtype, is_signed(dtype) ? std::numeric_limits<int64_t>::min() >> unused_bits : 0);
}

Value highest(DType dtype) {
  if (is_float(dtype)) return constant(dtype, kInfinity);
  if (dtype == DType::kBool) return integer_constant(dtype, 1);
  const int64_t unused_bits = 64 - (8 * byte_size(dtype)) + (is_signed(dtype) ? 1 : 0);
  return integer_constant(dtype, static_cast<int64_t>(~uint64_t{0} >> unused_bits));
}

Value real(const Value& x) {
  return is_complex(x.dtype()) ? retyping(Primitive::kReal, real_type(x.dtype()), {x}) : x;
}

Value imag(const Value& x) { return retyping(Primitive::kImag, real_type(x.dtype()), {x}); }

Value complex(const Value& real_part, const Value& imaginary_part) {
  const DType dtype = real_part.dtype() == DType::kF32 ? DType::kC64 : DType::kC128;
  return retyping(Primitive::kComplex, dtype, {real_part, imaginary_part});
}

Value operator+(const Value& a, const Value& b) {
  return a.dtype() == DType::kBool ? a | b : elementwise(Primitive::kAdd, {a, b});
}

Value operator*(const Value& a, const Value& b) {
  return a.dtype() == DType::kBool ? a & b : elementwise(Primitive::kMultiply, {a, b});
}

Value max(const Value& a, const Value& b) {
  return a.dtype() == DType::kBool ? a | b : elementwise(Primitive::kMax, {a, b});
}

Value min(const Value& a, const Value& b) {
  return a.dtype() == DType::kBool ? a & b : elementwise(Primitive::kMin, {a, b});
}

Value abs(const Value& x) {
  const bool never_negative =
      x.dtype() == DType::kBool || (is_integer(x.dtype()) && !is_signed(x.dtype()));
  return never_negative ? x : retyping(Primitive::kAbs, real_type(x.dtype()), {x});
}

Value combine(Combiner combiner, const Value& a, const Value& b) {
  switch (combiner) {
    case Combiner::kSum: return a + b;
    case Combiner::kProduct: return a * b;
    case Combiner::kMax: return max(a, b);
    case Combiner::kMin: return min(a, b);
  }
  throw std::logic_error("an unknown combiner");
}

}  // namespace lockstep::graph
