#include "graph/primitives.h"

#include <stdexcept>

namespace lockstep::graph {

std::string_view name(Primitive primitive) {
  using enum Primitive;
  switch (primitive) {
    case kAbs: return "abs";
    case kAdd: return "add";
    case kAnd: return "and";
    case kAtan2: return "atan2";
    case kCeil: return "ceil";
    case kComplex: return "complex";
    case kConvert: return "convert";
    case kCos: return "cosine";
    case kDivide: return "divide";
    case kExp: return "exponential";
    case kExpm1: return "exponential_minus_one";
    case kFloor: return "floor";
    case kImag: return "imag";
    case kLog: return "log";
    case kLog1p: return "log_plus_one";
    case kMax: return "maximum";
    case kMin: return "minimum";
    case kMultiply: return "multiply";
    case kNegate: return "negate";
    case kNot: return "not";
    case kOr: return "or";
    case kPower: return "power";
    case kReal: return "real";
    case kRemainder: return "remainder";
    case kRound: return "round_nearest_even";
    case kRsqrt: return "rsqrt";
    case kSelect: return "select";
    case kShiftRight: return "shift_right_logical";
    case kSigmoid: return "logistic";
    case kSin: return "sine";
    case kSqrt: return "sqrt";
    case kSubtract: return "subtract";
    case kTanh: return "tanh";
    case kXor: return "xor";
    case kGelu: return "gelu";
    case kGeluSlope: return "gelu_slope";
    case kAcos: return "acos";
    case kAcosh: return "acosh";
    case kAsin: return "asin";
    case kAsinh: return "asinh";
    case kAtan: return "atan";
    case kAtanh: return "atanh";
    case kBesselI1e: return "bessel_i1e";
    case kCosh: return "cosh";
    case kDigamma: return "digamma";
    case kErf: return "erf";
    case kErfInv: return "erf_inv";
    case kErfc: return "erfc";
    case kLgamma: return "lgamma";
    case kSinh: return "sinh";
    case kTan: return "tan";
    case kZeta: return "zeta";
  }
  throw std::logic_error("an unknown primitive");
}

}  // namespace lockstep::graph
