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

Value retyping(const char* name, DType dtype, Values operands) {
  const Shape shape = common_shape(operands).with(dtype);
  return Node::make(Op::kElementwise, shape, std::move(operands), {}, name);
}

}  // namespace

Value elementwise(const char* name, Values operands) {
  const DType dtype = operands.front().dtype();
  return retyping(name, dtype, std::move(operands));
}

Value compare(const char* direction, const Value& a, const Value& b) {
  Values operands{a, b};
  const Shape shape = common_shape(operands).with(DType::kBool);
  return Node::make(Op::kCompare, shape, std::move(operands), {}, direction);
}

Value select(const Value& condition, const Value& if_true, const Value& if_false) {
  Values operands{condition, if_true, if_false};
  Shape shape = common_shape(std::span(operands).subspan(1));
  if (shape.rank() == 0) shape = condition.shape().with(shape.dtype());
  expect(condition.dtype() == DType::kBool &&
             (condition.rank() == 0 || condition.dims() == shape.dims()),
         "select has a matching boolean condition", {condition.shape(), shape});
  return Node::make(Op::kElementwise, shape, std::move(operands), {}, "stablehlo.select");
}

Value convert(const Value& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (dtype == DType::kBool) return x != 0;
  Value source = is_complex(dtype) ? x : real(x);
  // XLA saturates where the processor, and so eager, wraps around: -1.0 must become 255 in u8.
  if (is_float(source.dtype()) && is_integer(dtype) && byte_size(dtype) < 4) {
    source = retyping("stablehlo.convert", DType::kI32, {source});
  }
  return source.dtype() == dtype ? source : retyping("stablehlo.convert", dtype, {source});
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
  return is_complex(x.dtype()) ? retyping("stablehlo.real", real_type(x.dtype()), {x}) : x;
}

Value imag(const Value& x) { return retyping("stablehlo.imag", real_type(x.dtype()), {x}); }

Value complex(const Value& real_part, const Value& imaginary_part) {
  const DType dtype = real_part.dtype() == DType::kF32 ? DType::kC64 : DType::kC128;
  return retyping("stablehlo.complex", dtype, {real_part, imaginary_part});
}

Value operator+(const Value& a, const Value& b) {
  return a.dtype() == DType::kBool ? a | b : elementwise("stablehlo.add", {a, b});
}

Value operator*(const Value& a, const Value& b) {
  return a.dtype() == DType::kBool ? a & b : elementwise("stablehlo.multiply", {a, b});
}

Value max(const Value& a, const Value& b) {
  return a.dtype() == DType::kBool ? a | b : elementwise("stablehlo.maximum", {a, b});
}

Value min(const Value& a, const Value& b) {
  return a.dtype() == DType::kBool ? a & b : elementwise("stablehlo.minimum", {a, b});
}

Value abs(const Value& x) {
  const bool never_negative =
      x.dtype() == DType::kBool || (is_integer(x.dtype()) && !is_signed(x.dtype()));
  return never_negative ? x : retyping("stablehlo.abs", real_type(x.dtype()), {x});
}

}  // namespace lockstep::graph
