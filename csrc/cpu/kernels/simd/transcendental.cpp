// The approximated functions that activations are made of, so that they can join a fused loop.

#include <array>
#include <numbers>

#include "cpu/kernels/simd/loops.h"
#include "cpu/kernels/simd/vector.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

Vector exp_of_any(Vector x) {
  // Beyond these the result is infinite, or 0. NaN passes.
  x = x > 89.0F ? splat(89) : x;
  const auto [factor, shifted] = split_exp(x < -128.0F ? splat(-128) : x);
#if LOCKSTEP_LANES == 16
  return _mm512_maskz_scalef_ps(0xffff, factor, shifted - Power::kRounder);
#else
  // In two halves, each of which a float can hold.
  const IntVector whole =
      std::bit_cast<IntVector>(shifted) - std::bit_cast<int32_t>(Power::kRounder);
  const auto two_to = [](IntVector n) { return std::bit_cast<Vector>((n + 127) << 23); };
  return factor * two_to(whole >> 1) * two_to(whole - (whole >> 1));
#endif
}

Vector sigmoid_of_any(Vector x) { return 1 / (1 + exp_of_any(-x)); }

// Taylor's series near zero, and elsewhere formula 7.1.26 of Abramowitz and Stegun.
Vector erf(Vector x) {
  const Vector square = x * x;
  Vector series = splat(1.0F / 9360);
  for (const float term : {-1.0F / 1320, 1.0F / 216, -1.0F / 42, 0.1F, -1.0F / 3, 1.0F})
    series = (series * square) + term;
  const Vector t = 1 / (1 + (0.3275911F * (x < 0 ? -x : x)));
  Vector tail = splat(1.061405429F);
  for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F})
    tail = (tail * t) + term;
  const Vector far = square > 36.0F ? splat(1) : 1 - (tail * t * exp(-square));
  return square < 0.5F ? x * series * (2 * std::numbers::inv_sqrtpi_v<float>) : x < 0 ? -far : far;
}

// Not inlined, since two copies might fuse different products and sums.
template <Vector (*function)(Vector)>
[[gnu::noinline, gnu::flatten]] void on_vectors(float* out, const float* x, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(out + i, function(load(x + i)));
}

template <Vector (*function)(Vector)>
void apply(void* out, const void* a, const void* /*b*/, const void* /*c*/, int64_t count) {
  auto* const results = static_cast<float*>(out);
  const auto* const x = static_cast<const float*>(a);
  const int64_t whole = count / kLanes * kLanes;
  on_vectors<function>(results, x, whole);
  if (whole == count) return;
  std::array<float, kLanes> tail{};
  std::copy(x + whole, x + count, tail.begin());
  on_vectors<function>(tail.data(), tail.data(), count - whole);
  std::copy_n(tail.begin(), count - whole, results + whole);
}

}  // namespace

Loop transcendental_loop(graph::Primitive primitive) {
  switch (primitive) {
    case graph::Primitive::kExp: return apply<exp_of_any>;
    case graph::Primitive::kSigmoid: return apply<sigmoid_of_any>;
    case graph::Primitive::kTanh: return apply<tanh>;
    case graph::Primitive::kErf: return apply<erf>;
    default: return nullptr;
  }
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
