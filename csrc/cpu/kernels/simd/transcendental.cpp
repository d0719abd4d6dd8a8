// The approximated functions that activations and losses are made of, so that they can join a fused
// loop.

#include <array>
#include <numbers>

#include "cpu/kernels/simd/loops.h"
#include "cpu/kernels/simd/vector.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// NaN passes these two. Of a constant limit the compiler would make a comparison and a blend.
#if LOCKSTEP_LANES == 8
Vector at_most(float limit, Vector x) { return _mm256_min_ps(splat(limit), x); }
Vector at_least(float limit, Vector x) { return _mm256_max_ps(splat(limit), x); }
#else
Vector at_most(float limit, Vector x) { return x > limit ? splat(limit) : x; }
Vector at_least(float limit, Vector x) { return x < limit ? splat(limit) : x; }
#endif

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

#if LOCKSTEP_LANES == 16
// Lane i holds a quintic in t for erf((i + t) / 4), highest power first. It is exact at 0, and
// otherwise a least-squares fit at Chebyshev's nodes of [0, 1]. Lane 0 fits the relative error.
constexpr std::array<Vector, 6> kErfPieces{
    {{1.0356895e-4F, 4.4811717e-5F, -2.5935651e-5F, -6.501711e-5F, -5.9793496e-5F, -3.0170911e-5F,
      -2.4132576e-6F, 1.1013002e-5F, 1.2170921e-5F, 8.199029e-6F, 4.162511e-6F, 1.7002848e-6F,
      5.758167e-7F, 1.643932e-7F, 3.9979984e-8F, 8.340907e-9F},
     {7.695962e-6F, 5.339814e-4F, 7.502449e-4F, 6.006075e-4F, 2.602077e-4F, -4.163261e-5F,
      -1.8682143e-4F, -1.9221957e-4F, -1.3356833e-4F, -7.20919e-5F, -3.1767853e-5F, -1.1709207e-5F,
      -3.6604733e-6F, -9.791582e-7F, -2.2547208e-7F, -4.488887e-8F},
     {-5.8800583e-3F, -4.8500514e-3F, -2.3056858e-3F, 4.1316522e-4F, 2.1673949e-3F, 2.626535e-3F,
      2.1741223e-3F, 1.4107025e-3F, 7.5292046e-4F, 3.3821684e-4F, 1.2953373e-4F, 4.2639796e-5F,
      1.2129511e-5F, 2.9931698e-6F, 6.425482e-7F, 1.2025397e-7F},
     {4.103051e-7F, -0.016558476F, -0.027458245F, -0.030136287F, -0.02594544F, -0.018480133F,
      -0.01115103F, -5.77268e-3F, -2.5832409e-3F, -1.0041195e-3F, -3.4015474e-4F, -1.0066121e-4F,
      -2.6067355e-5F, -5.9149806e-6F, -1.1772681e-6F, -2.0569081e-7F},
     {0.28209478F, 0.26500323F, 0.21969539F, 0.16073269F, 0.10377696F, 0.05913042F, 0.029732665F,
      0.013193778F, 5.1667364e-3F, 1.7855605e-3F, 5.4455677e-4F, 1.465619e-4F, 3.4810277e-5F,
      7.2962753e-6F, 1.3495882e-6F, 2.2029593e-7F},
     {0.0F, 0.2763264F, 0.5204999F, 0.71115565F, 0.8427008F, 0.92290014F, 0.96610516F, 0.9866717F,
      0.9953223F, 0.9985373F, 0.999593F, 0.9998994F, 0.9999779F, 0.9999957F, 0.9999993F,
      0.9999999F}}};

constexpr float kPiecesInOne = 4;
#else
constexpr Vector in_each_four(std::array<float, 4> numbers) {
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return Vector{numbers[I % 4]...};
  }(std::make_index_sequence<kLanes>());
}

// The same with polynomials for erf(i + t) in four lanes, among which a permutation is quickest.
constexpr std::array<Vector, 9> kErfPieces{
    in_each_four({0.009671623F, -2.5019029e-3F, 3.9915813e-4F, -1.2552345e-4F}),
    in_each_four({-0.03436324F, 6.19757e-3F, -1.2167868e-3F, 5.9110584e-4F}),
    in_each_four({2.447581e-3F, 0.015199134F, -1.3841894e-3F, -1.2286394e-3F}),
    in_each_four({0.11287378F, -0.075663894F, 0.013898673F, 1.5334625e-3F}),
    in_each_four({-2.3052386e-4F, 0.071389094F, -0.034594923F, -1.3361372e-3F}),
    in_each_four({-0.3760738F, 0.13796932F, 0.048214212F, 8.8011177e-4F}),
    in_each_four({-3.8065098e-6F, -0.41507468F, -0.041326676F, -4.3261764e-4F}),
    in_each_four({1.1283792F, 0.41510683F, 0.020666158F, 1.4033396e-4F}),
    in_each_four({0.0F, 0.8427008F, 0.9953223F, 0.9999779F}),
};
constexpr float kPiecesInOne = 1;
#endif

// Lane i of the result is lane `pieces[i]` of the terms.
Vector terms_of(Vector terms, IntVector pieces) {
#if LOCKSTEP_LANES == 16
  return _mm512_maskz_permutexvar_ps(0xffff, std::bit_cast<__m512i>(pieces), terms);
#elif LOCKSTEP_LANES == 8
  return _mm256_permutevar_ps(terms, std::bit_cast<__m256i>(pieces));
#else
  pieces &= 3;
  return Vector{terms[pieces[0]], terms[pieces[1]], terms[pieces[2]], terms[pieces[3]]};
#endif
}

Vector erf(Vector x) {
  const IntVector sign = std::bit_cast<IntVector>(x) & INT32_MIN;
  const Vector size = std::bit_cast<Vector>(std::bit_cast<IntVector>(x) ^ sign);
  // The last piece has reached 1 by then. NaN passes, and takes the first piece.
  const Vector place = kPiecesInOne * at_most(3.99F, size);
  const IntVector piece = __builtin_convertvector(place, IntVector);
  const Vector t = place - __builtin_convertvector(piece, Vector);
  Vector sum = terms_of(kErfPieces[0], piece);
  for (size_t i = 1; i < kErfPieces.size(); ++i) sum = (sum * t) + terms_of(kErfPieces[i], piece);
  return std::bit_cast<Vector>(std::bit_cast<IntVector>(sum) | sign);
}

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
    default: return nullptr;
  }
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
