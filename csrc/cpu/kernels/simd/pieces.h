// Odd functions that level off, as a polynomial for each of a few equal pieces of their range.
//
// Lane i of a table holds the polynomial in t for the place i + t, highest power first. It is exact
// at t = 0, and otherwise a least-squares fit at Chebyshev's nodes of [0, 1].
#pragma once

#include <array>

#include "cpu/kernels/simd/vector.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

#if LOCKSTEP_LANES == 16
inline constexpr float kPieces = 16;

// Of erf up to 4. Lane 0 fits the relative error.
inline constexpr std::array<Vector, 6> kErfPieces{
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

// Of the slope of gelu, less a half, up to 6.4.
inline constexpr std::array<Vector, 6> kGeluSlopePieces{
    {{5.298737e-4F, 5.3647145e-5F, -3.625657e-4F, -3.569884e-4F, -9.3079165e-5F, 9.7748685e-5F,
      1.1060519e-4F, 4.7841928e-5F, 5.642119e-6F, -8.300623e-6F, -7.924401e-6F, -5.264473e-7F,
      -2.582791e-6F, 3.3978995e-7F, -2.097325e-6F, -2.2525196e-6F},
     {1.2069372e-4F, 2.8519044e-3F, 2.9568146e-3F, 9.684338e-4F, -8.3257636e-4F, -1.2223801e-3F,
      -6.812313e-4F, -1.2348572e-4F, 9.2853e-5F, 1.00405596e-4F, 5.6014997e-5F, 1.2498035e-5F,
      9.872613e-6F, -3.7986902e-7F, 5.8577784e-6F, 6.206448e-6F},
     {-0.017089132F, -0.0115605295F, 1.5318854e-4F, 8.3440365e-3F, 8.789283e-3F, 4.6426803e-3F,
      7.41394e-4F, -9.126555e-4F, -9.460278e-4F, -5.274303e-4F, -2.1250796e-4F, -5.712364e-5F,
      -2.0062274e-5F, -1.5135861e-6F, -6.1470555e-6F, -6.243038e-6F},
     {1.5737582e-5F, -0.045221645F, -0.062283326F, -0.047733456F, -0.020460702F, -8.563157e-6F,
      7.5695124e-3F, 6.8129892e-3F, 3.8068425e-3F, 1.5775543e-3F, 5.147129e-4F, 1.3172986e-4F,
      3.0915013e-5F, 4.4578996e-6F, 3.230573e-6F, 2.795787e-6F},
     {0.31915265F, 0.27104473F, 0.15759169F, 0.0434984F, -0.024845196F, -0.043191936F,
      -0.033681475F, -0.01849088F, -7.857481e-3F, -2.682302e-3F, -7.496217e-4F, -1.7266291e-4F,
      -3.3695236e-5F, -5.250427e-6F, -1.1681466e-6F, -5.652981e-7F},
     {0.0F, 0.3027298F, 0.5198978F, 0.6179536F, 0.62267405F, 0.5852318F, 0.54554933F, 0.51960814F,
      0.5069419F, 0.5020437F, 0.50050366F, 0.5001043F, 0.50001824F, 0.5000027F, 0.50000036F,
      0.50000006F}}};
#else
// A permutation is quickest among four lanes.
inline constexpr float kPieces = 4;

constexpr Vector in_each_four(std::array<float, 4> numbers) {
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return Vector{numbers[I % 4]...};
  }(std::make_index_sequence<kLanes>());
}

inline constexpr std::array<Vector, 9> kErfPieces{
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

inline constexpr std::array<Vector, 10> kGeluSlopePieces{
    in_each_four({-0.046101693F, 7.3469025e-3F, 1.4639788e-3F, -2.8540185e-4F}),
    in_each_four({0.27977297F, -0.012708719F, -9.344104e-3F, 1.4192425e-3F}),
    in_each_four({-0.5635333F, -0.071122624F, 0.026164431F, -3.075323e-3F}),
    in_each_four({0.20221548F, 0.26648223F, -0.03920273F, 3.8991473e-3F}),
    in_each_four({0.5455103F, -0.26971114F, 0.024820503F, -3.3498264e-3F}),
    in_each_four({0.020227594F, -0.16610104F, 0.019925626F, 2.1877522e-3F}),
    in_each_four({-1.092226F, 0.55649155F, -0.06022289F, -1.1618119e-3F}),
    in_each_four({1.9826702e-4F, -0.3270216F, 0.06090148F, 4.8242178e-4F}),
    in_each_four({1.2766105F, -0.09938766F, -0.031429987F, -1.3443727e-4F}),
    in_each_four({0.0F, 0.62267405F, 0.5069419F, 0.50001824F}),
};
#endif

// Lane i of the result is lane `pieces[i]` of the terms.
inline Vector terms_of(Vector terms, IntVector pieces) {
#if LOCKSTEP_LANES == 16
  return _mm512_maskz_permutexvar_ps(0xffff, std::bit_cast<__m512i>(pieces), terms);
#elif LOCKSTEP_LANES == 8
  return _mm256_permutevar_ps(terms, std::bit_cast<__m256i>(pieces));
#else
  pieces &= 3;
  return Vector{terms[pieces[0]], terms[pieces[1]], terms[pieces[2]], terms[pieces[3]]};
#endif
}

// For a table that reaches up to `end`.
template <size_t kTerms>
Vector by_pieces(const std::array<Vector, kTerms>& table, float end, Vector x) {
  const IntVector sign = std::bit_cast<IntVector>(x) & INT32_MIN;
  const Vector size = std::bit_cast<Vector>(std::bit_cast<IntVector>(x) ^ sign);
  // The last piece has levelled off by then. NaN passes, and takes the first piece.
  const Vector place = (kPieces / end) * at_most(end - 0.01F, size);
  const IntVector piece = __builtin_convertvector(place, IntVector);
  const Vector t = place - __builtin_convertvector(piece, Vector);
  Vector sum = terms_of(table[0], piece);
  for (size_t i = 1; i < kTerms; ++i) sum = (sum * t) + terms_of(table[i], piece);
  return std::bit_cast<Vector>(std::bit_cast<IntVector>(sum) | sign);
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
