// The functions that an elementwise node can apply.
#pragma once

#include <cstdint>
#include <string_view>

namespace lockstep::graph {

// clang-format off
enum class Primitive : uint8_t {
  kAbs, kAdd, kAnd, kAtan2, kCeil, kComplex, kConvert, kCos, kDivide, kExp, kExpm1, kFloor, kImag,
  kLog, kLog1p, kMax, kMin, kMultiply, kNegate, kNot, kOr, kPower, kReal, kRemainder, kRound,
  kRsqrt, kSelect, kShiftRight, kSigmoid, kSin, kSqrt, kSubtract, kTanh, kXor,
  // For float32 alone. See gelu.h.
  kGelu, kGeluSlope,
  // The special functions, which a compiler expands into those above.
  kAcos, kAcosh, kAsin, kAsinh, kAtan, kAtanh, kBesselI1e, kCosh, kDigamma, kErf, kErfInv, kErfc,
  kLgamma, kSinh, kTan, kZeta,
};
// clang-format on

constexpr bool is_special(Primitive primitive) { return primitive >= Primitive::kAcos; }
// As the specification of StableHLO, or for a special function that of CHLO, calls it.
std::string_view name(Primitive primitive);

}  // namespace lockstep::graph
