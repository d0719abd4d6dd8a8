// The approximated functions that activations and losses are made of, so that they can join a fused
// loop.

#include <array>
#include <numbers>

#include "cpu/kernels/simd/loops.h"
#include "cpu/kernels/simd/pieces.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

Vector exp_of_any(Vector x) {
  // Beyond these the result is infinite, or 0.
  const auto [factor, shifted] = split_exp(at_least(-128, at_most(89, x)));
#if LOCKSTEP_LANES == 16
  return _mm512_maskz_scalef_ps(0xffff, factor, shifted - Power::kRounder);
#else
  // In two halves, each of which a float can hold.
  const IntVector whole = whole_of(shifted);
  return factor * two_to(whole >> 1) * two_to(whole - (whole >> 1));
#endif
}

Vector sigmoid_of_any(Vector x) {
#if LOCKSTEP_LANES == 16
  return 1 / (1 + exp_of_any(-x));
#else
  // A tiny power is lost in the sum, and a float holds half of the largest.
  const auto [factor, shifted] = split_exp(-at_most(64, at_least(-89, x)));
  return 1 / (1 + ((factor + factor) * two_to(whole_of(shifted) - 1)));
#endif
}

// Near zero the difference would cancel, so a series serves there.
Vector expm1(Vector x) {
  Vector series = splat(1.0F / 39916800);
  for (const float factorial :
       {3628800.F, 362880.F, 40320.F, 5040.F, 720.F, 120.F, 24.F, 6.F, 2.F, 1.F})
    series = (series * x) + (1 / factorial);
  return x * x < 1.0F ? x * series : exp_of_any(x) - 1;
}

// With x a power of two times 1 + f, by the series of 2 atanh(f / (2 + f)).
Vector log(Vector x) {
  constexpr auto kRootOfHalf = std::bit_cast<int32_t>(std::numbers::sqrt2_v<float> / 2);
  const IntVector is_denormal = x < std::numeric_limits<float>::min();
  const IntVector bits =
      (std::bit_cast<IntVector>(is_denormal ? x * 0x1p23F : x) & INT32_MAX) - kRootOfHalf;
  const auto exponent = __builtin_convertvector((bits >> 23) - (is_denormal & 23), Vector);
  const Vector f = std::bit_cast<Vector>((bits & 0x7fffff) + kRootOfHalf) - 1;
  const Vector s = f / (2 + f);
  Vector series = splat(2.0F / 9);
  for (const float term : {2.0F / 7, 2.0F / 5, 2.0F / 3}) series = (series * (s * s)) + term;
  const Vector finite =
      (exponent * kLn2High) + (f - ((s * (f - (s * s * series))) - (exponent * kLn2Low)));
  const Vector beyond = x == 0  ? splat(-kInfinity)
                        : x < 0 ? splat(std::numeric_limits<float>::quiet_NaN())
                                : x;
  return ((x > 0) & (x < kInfinity)) ? finite : beyond;
}

// The second term restores what the sum has rounded away.
Vector log1p(Vector x) {
  const Vector sum = 1 + x;
  const Vector lost = ((sum > 0) & (sum < kInfinity)) ? (x - (sum - 1)) / sum : Vector{};
  return sum == 1 ? x : log(sum) + lost;
}

Vector erf(Vector x) { return by_pieces(kErfPieces, 4, x); }

Vector gelu(Vector x) { return 0.5F * x * (1 + erf(x * (std::numbers::sqrt2_v<float> / 2))); }

// As its formula, it is NaN at infinity.
Vector gelu_slope(Vector x) { return by_pieces(kGeluSlopePieces, 6.4F, x) + ((x * 0) + 0.5F); }

// Not inlined, since two copies might fuse different products and sums.
template <Vector (*function)(Vector)>
[[gnu::noinline, gnu::flatten]] void on_vectors(float* out, const float* x, int64_t count,
                                                const void* b, const void* c) {
  for (int64_t i = 0; i < count; i += kLanes) {
    __builtin_prefetch(static_cast<const float*>(b) + i, 0, 2);
    __builtin_prefetch(static_cast<const float*>(c) + i, 0, 2);
    store(out + i, function(load(x + i)));
  }
}

template <Vector (*function)(Vector)>
void apply(void* out, const void* a, const void* b, const void* c, int64_t count) {
  auto* const results = static_cast<float*>(out);
  const auto* const x = static_cast<const float*>(a);
  const int64_t whole = count / kLanes * kLanes;
  on_vectors<function>(results, x, whole, b, c);
  if (whole == count) return;
  std::array<float, kLanes> tail{};
  std::copy(x + whole, x + count, tail.begin());
  on_vectors<function>(tail.data(), tail.data(), count - whole, x, x);
  std::copy_n(tail.begin(), count - whole, results + whole);
}

}  // namespace

Loop transcendental_loop(graph::Primitive primitive) {
  switch (primitive) {
    case graph::Primitive::kExp: return apply<exp_of_any>;
    case graph::Primitive::kExpm1: return apply<expm1>;
    case graph::Primitive::kLog: return apply<log>;
    case graph::Primitive::kLog1p: return apply<log1p>;
    case graph::Primitive::kSigmoid: return apply<sigmoid_of_any>;
    case graph::Primitive::kTanh: return apply<tanh>;
    case graph::Primitive::kErf: return apply<erf>;
    case graph::Primitive::kGelu: return apply<gelu>;
    case graph::Primitive::kGeluSlope: return apply<gelu_slope>;
    default: return nullptr;
  }
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
