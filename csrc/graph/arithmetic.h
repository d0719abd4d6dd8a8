// Elementwise primitives. Operands share a dtype and a shape, except that one of rank 0 is
// broadcast. A plain number stands for a constant of the other operand's dtype.
#pragma once

#include "graph/builder.h"

namespace lockstep::graph {

Value elementwise(Primitive primitive, Values operands);
Value compare(Direction direction, const Value& a, const Value& b);
Value select(const Value& condition, const Value& if_true, const Value& if_false);

// As a C++ cast does; a complex number loses its imaginary part unless `dtype` is bool.
Value convert(const Value& x, DType dtype);

// The neutral elements of max and min: infinities for floats.
Value lowest(DType dtype);
Value highest(DType dtype);

Value real(const Value& x);
Value imag(const Value& x);
Value complex(const Value& real_part, const Value& imaginary_part);

// On booleans, + means "or" and * means "and", as in PyTorch.
Value operator+(const Value& a, const Value& b);
Value operator*(const Value& a, const Value& b);

// These two propagate NaN.
Value max(const Value& a, const Value& b);
Value min(const Value& a, const Value& b);

Value abs(const Value& x);
Value combine(Combiner combiner, const Value& a, const Value& b);

// clang-format off
inline Value operator-(const Value& x) { return elementwise(Primitive::kNegate, {x}); }
inline Value operator~(const Value& x) { return elementwise(Primitive::kNot, {x}); }
inline Value ceil(const Value& x) { return elementwise(Primitive::kCeil, {x}); }
inline Value cos(const Value& x) { return elementwise(Primitive::kCos, {x}); }
inline Value erf(const Value& x) { return elementwise(Primitive::kErf, {x}); }
inline Value exp(const Value& x) { return elementwise(Primitive::kExp, {x}); }
inline Value expm1(const Value& x) { return elementwise(Primitive::kExpm1, {x}); }
inline Value floor(const Value& x) { return elementwise(Primitive::kFloor, {x}); }
inline Value log(const Value& x) { return elementwise(Primitive::kLog, {x}); }
inline Value log1p(const Value& x) { return elementwise(Primitive::kLog1p, {x}); }
inline Value round(const Value& x) { return elementwise(Primitive::kRound, {x}); }
inline Value rsqrt(const Value& x) { return elementwise(Primitive::kRsqrt, {x}); }
inline Value sigmoid(const Value& x) { return elementwise(Primitive::kSigmoid, {x}); }
inline Value sin(const Value& x) { return elementwise(Primitive::kSin, {x}); }
inline Value sqrt(const Value& x) { return elementwise(Primitive::kSqrt, {x}); }
inline Value tanh(const Value& x) { return elementwise(Primitive::kTanh, {x}); }

inline Value operator-(const Value& a, const Value& b) { return elementwise(Primitive::kSubtract, {a, b}); }
inline Value operator/(const Value& a, const Value& b) { return elementwise(Primitive::kDivide, {a, b}); }
inline Value operator%(const Value& a, const Value& b) { return elementwise(Primitive::kRemainder, {a, b}); }
inline Value operator&(const Value& a, const Value& b) { return elementwise(Primitive::kAnd, {a, b}); }
inline Value operator|(const Value& a, const Value& b) { return elementwise(Primitive::kOr, {a, b}); }
inline Value operator^(const Value& a, const Value& b) { return elementwise(Primitive::kXor, {a, b}); }
inline Value operator>>(const Value& a, const Value& b) { return elementwise(Primitive::kShiftRight, {a, b}); }
inline Value pow(const Value& a, const Value& b) { return elementwise(Primitive::kPower, {a, b}); }

inline Value operator==(const Value& a, const Value& b) { return compare(Direction::kEqual, a, b); }
inline Value operator!=(const Value& a, const Value& b) { return compare(Direction::kNotEqual, a, b); }
inline Value operator<(const Value& a, const Value& b) { return compare(Direction::kLess, a, b); }
inline Value operator<=(const Value& a, const Value& b) { return compare(Direction::kLessOrEqual, a, b); }
inline Value operator>(const Value& a, const Value& b) { return compare(Direction::kGreater, a, b); }
inline Value operator>=(const Value& a, const Value& b) { return compare(Direction::kGreaterOrEqual, a, b); }
// clang-format on

inline Value constant_like(const Value& x, double number) { return constant(x.dtype(), number); }
inline Value is_nan(const Value& x) { return compare(Direction::kNotEqual, x, x); }
inline Value conj(const Value& x) { return is_complex(x.dtype()) ? complex(real(x), -imag(x)) : x; }
inline Value square(const Value& x) { return x * x; }

// Widens to the type that arithmetic is carried out in.
inline Value to_math(const Value& x) { return convert(x, math_type(x.dtype())); }

#define LOCKSTEP_WITH_NUMBERS(function)                                                        \
  inline Value function(const Value& a, double b) { return function(a, constant_like(a, b)); } \
  inline Value function(double a, const Value& b) { return function(constant_like(b, a), b); }

LOCKSTEP_WITH_NUMBERS(operator+)
LOCKSTEP_WITH_NUMBERS(operator-)
LOCKSTEP_WITH_NUMBERS(operator*)
LOCKSTEP_WITH_NUMBERS(operator/)
LOCKSTEP_WITH_NUMBERS(operator>>)
LOCKSTEP_WITH_NUMBERS(operator==)
LOCKSTEP_WITH_NUMBERS(operator!=)
LOCKSTEP_WITH_NUMBERS(operator<)
LOCKSTEP_WITH_NUMBERS(operator<=)
LOCKSTEP_WITH_NUMBERS(operator>)
LOCKSTEP_WITH_NUMBERS(operator>=)
LOCKSTEP_WITH_NUMBERS(max)
LOCKSTEP_WITH_NUMBERS(min)

#undef LOCKSTEP_WITH_NUMBERS

inline Value select(const Value& condition, const Value& if_true, double if_false) {
  return select(condition, if_true, constant_like(if_true, if_false));
}

inline Value select(const Value& condition, double if_true, const Value& if_false) {
  return select(condition, constant_like(if_false, if_true), if_false);
}

}  // namespace lockstep::graph
