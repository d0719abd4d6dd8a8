// Elementwise primitives. Operands share a dtype and a shape, except that one of rank 0 is
// broadcast. A plain number stands for a constant of the other operand's dtype.
#pragma once

#include "graph/builder.h"

namespace lockstep::graph {

// `name` is the MLIR op.
Value elementwise(const char* name, Values operands);
Value compare(const char* direction, const Value& a, const Value& b);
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

// clang-format off
inline Value operator-(const Value& x) { return elementwise("stablehlo.negate", {x}); }
inline Value operator~(const Value& x) { return elementwise("stablehlo.not", {x}); }
inline Value ceil(const Value& x) { return elementwise("stablehlo.ceil", {x}); }
inline Value cos(const Value& x) { return elementwise("stablehlo.cosine", {x}); }
inline Value erf(const Value& x) { return elementwise("chlo.erf", {x}); }
inline Value exp(const Value& x) { return elementwise("stablehlo.exponential", {x}); }
inline Value expm1(const Value& x) { return elementwise("stablehlo.exponential_minus_one", {x}); }
inline Value floor(const Value& x) { return elementwise("stablehlo.floor", {x}); }
inline Value log(const Value& x) { return elementwise("stablehlo.log", {x}); }
inline Value log1p(const Value& x) { return elementwise("stablehlo.log_plus_one", {x}); }
inline Value round(const Value& x) { return elementwise("stablehlo.round_nearest_even", {x}); }
inline Value rsqrt(const Value& x) { return elementwise("stablehlo.rsqrt", {x}); }
inline Value sigmoid(const Value& x) { return elementwise("stablehlo.logistic", {x}); }
inline Value sin(const Value& x) { return elementwise("stablehlo.sine", {x}); }
inline Value sqrt(const Value& x) { return elementwise("stablehlo.sqrt", {x}); }
inline Value tanh(const Value& x) { return elementwise("stablehlo.tanh", {x}); }

inline Value operator-(const Value& a, const Value& b) { return elementwise("stablehlo.subtract", {a, b}); }
inline Value operator/(const Value& a, const Value& b) { return elementwise("stablehlo.divide", {a, b}); }
inline Value operator%(const Value& a, const Value& b) { return elementwise("stablehlo.remainder", {a, b}); }
inline Value operator&(const Value& a, const Value& b) { return elementwise("stablehlo.and", {a, b}); }
inline Value operator|(const Value& a, const Value& b) { return elementwise("stablehlo.or", {a, b}); }
inline Value operator^(const Value& a, const Value& b) { return elementwise("stablehlo.xor", {a, b}); }
inline Value operator>>(const Value& a, const Value& b) { return elementwise("stablehlo.shift_right_logical", {a, b}); }
inline Value pow(const Value& a, const Value& b) { return elementwise("stablehlo.power", {a, b}); }

inline Value operator==(const Value& a, const Value& b) { return compare("EQ", a, b); }
inline Value operator!=(const Value& a, const Value& b) { return compare("NE", a, b); }
inline Value operator<(const Value& a, const Value& b) { return compare("LT", a, b); }
inline Value operator<=(const Value& a, const Value& b) { return compare("LE", a, b); }
inline Value operator>(const Value& a, const Value& b) { return compare("GT", a, b); }
inline Value operator>=(const Value& a, const Value& b) { return compare("GE", a, b); }
// clang-format on

inline Value constant_like(const Value& x, double number) { return constant(x.dtype(), number); }
inline Value is_nan(const Value& x) { return compare("NE", x, x); }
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
