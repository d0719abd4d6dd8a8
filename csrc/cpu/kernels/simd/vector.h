// Vectors of floats. This folder is compiled once for each instruction set, into the namespace
// LOCKSTEP_ISA, with vectors of LOCKSTEP_LANES.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <utility>

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

inline constexpr int64_t kLanes = LOCKSTEP_LANES;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Vector [[gnu::vector_size(kLanes * sizeof(float))]] = float;
using IntVector [[gnu::vector_size(kLanes * sizeof(float))]] = int32_t;

inline constexpr IntVector kLaneNumbers = []<int32_t... I>(std::integer_sequence<int32_t, I...>) {
  return IntVector{I...};
}(std::make_integer_sequence<int32_t, kLanes>());

// Subtracting zero changes no number, so the compiler makes this a plain broadcast.
inline Vector splat(float number) { return number - Vector{}; }

inline Vector load(const float* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof(vector));
  return vector;
}

inline void store(float* to, Vector vector) { std::memcpy(to, &vector, sizeof(vector)); }

// Lane i of the result is lane `source(i)` of `a` and `b` end to end.
template <class Source>
[[gnu::always_inline]] inline Vector shuffle(Vector a, Vector b, Source /*source*/) {
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return __builtin_shufflevector(a, b, Source()(I)...);
  }(std::make_index_sequence<kLanes>());
}

// A whole vector's worth of a row.
struct Whole {
  Vector get(const float* row) const { return load(row + offset); }
  void put(float* row, Vector vector) const { store(row + offset, vector); }
  static Vector padded(Vector vector, float /*fill*/) { return vector; }

  int64_t offset;
  static constexpr int64_t count = kLanes;  // NOLINT(readability-identifier-naming): as Tail's.
};

// The end of a row, which fills only `count` lanes.
struct Tail {
  IntVector is_filled() const { return kLaneNumbers < static_cast<int32_t>(count); }
#if LOCKSTEP_LANES == 16
  __mmask16 mask() const { return (1U << count) - 1; }
  Vector get(const float* row) const { return _mm512_maskz_loadu_ps(mask(), row + offset); }
  void put(float* row, Vector vector) const { _mm512_mask_storeu_ps(row + offset, mask(), vector); }
#elif LOCKSTEP_LANES == 8
  auto mask() const { return std::bit_cast<__m256i>(is_filled()); }
  Vector get(const float* row) const { return _mm256_maskload_ps(row + offset, mask()); }
  // A masked store takes AMD's cores up to 18 cycles.
  void put(float* row, Vector vector) const {
    float* to = row + offset;
    __m128 rest = _mm256_castps256_ps128(vector);
    if ((count & 4) != 0) {
      _mm_storeu_ps(std::exchange(to, to + 4), rest);
      rest = _mm256_extractf128_ps(vector, 1);
    }
    if ((count & 2) != 0) {
      std::memcpy(std::exchange(to, to + 2), &rest, 2 * sizeof(float));
      rest = _mm_movehl_ps(rest, rest);
    }
    if ((count & 1) != 0) *to = rest[0];
    if (count == kLanes) store(to, vector);
  }
#else
  Vector get(const float* row) const {
    Vector vector{};
    std::memcpy(&vector, row + offset, count * sizeof(float));
    return vector;
  }
  void put(float* row, Vector vector) const {
    std::memcpy(row + offset, &vector, count * sizeof(float));
  }
#endif
  Vector padded(Vector vector, float fill) const { return is_filled() ? vector : splat(fill); }

  int64_t offset;
  int64_t count;
};

// Calls `visit` with a Whole or a Tail for each part of a row.
template <class Visit>
[[gnu::always_inline]] inline void along(int64_t length, const Visit& visit) {
  int64_t offset = 0;
  for (; offset + kLanes <= length; offset += kLanes) visit(Whole{offset});
  if (offset < length) visit(Tail{offset, length - offset});
}

// Combines the lanes by halves.
template <int64_t kWidth = kLanes / 2, class Combine>
[[gnu::always_inline]] inline float across(Vector vector, const Combine& combine) {
  if constexpr (kWidth == 0) {
    return vector[0];
  } else {
    const Vector other = shuffle(vector, vector, [](int64_t lane) { return lane ^ kWidth; });
    return across<kWidth / 2>(combine(vector, other), combine);
  }
}

// A row is summed in blocks, so that rounding errors do not grow with its length.
inline constexpr int64_t kSummedBlock = 64 * kLanes;

// Each lane's sum within the block that starts at `first`.
template <class Term>
[[gnu::always_inline]] inline Vector sum_block(int64_t first, int64_t length, const Term& term) {
  Vector block{};
  along(std::min(kSummedBlock, length - first), [&](auto part) {
    part.offset += first;
    block += part.padded(term(part), 0);
  });
  return block;
}

template <class Term>
[[gnu::always_inline]] inline float sum_along(int64_t length, const Term& term) {
  double sum = 0;
  for (int64_t first = 0; first < length; first += kSummedBlock)
    sum += across(sum_block(first, length, term), std::plus<>());
  return static_cast<float>(sum);
}

// This passes over NaN, which callers meet again when they subtract it from the row.
inline float greatest(const float* row, int64_t length) {
  const auto greater = [](Vector best, Vector x) { return x > best ? x : best; };
  Vector best = splat(-kInfinity);
  along(length, [&](auto part) { best = greater(best, part.padded(part.get(row), -kInfinity)); });
  return across(best, greater);
}

// NaN passes these two. Of a constant limit the compiler would make a comparison and a blend.
#if LOCKSTEP_LANES == 8
inline Vector at_most(float limit, Vector x) { return _mm256_min_ps(splat(limit), x); }
inline Vector at_least(float limit, Vector x) { return _mm256_max_ps(splat(limit), x); }
#else
inline Vector at_most(float limit, Vector x) { return x > limit ? splat(limit) : x; }
inline Vector at_least(float limit, Vector x) { return x < limit ? splat(limit) : x; }
#endif

// ln 2 in two parts, of which the first times a small whole number is exact.
inline constexpr float kLn2High = 0x1.62e4p-1F;
inline constexpr float kLn2Low = 0x1.7f7d1cp-20F;

// A power of e, as a factor near 1 and a power of two.
struct Power {
  // Adding this leaves the nearest whole number in the low bits.
  static constexpr float kRounder = 0x1.8p23F;

  Vector factor;
  // The exponent of two, plus kRounder.
  Vector shifted;
};

inline Power split_exp(Vector x) {
  constexpr float kRounder = Power::kRounder;
  constexpr float kLog2E = 0x1.715476p0F;
  const Vector shifted = (x * kLog2E) + kRounder;
  const Vector whole = shifted - kRounder;
  const Vector rest = x - (whole * kLn2High) - (whole * kLn2Low);
  // These terms make the greatest relative error least, at 4e-9.
  Vector series = splat(0.0013814539F);
  for (const float term : {0.008368745F, 0.04166839F, 0.16666521F, 0.49999994F, 1.0F, 1.0F})
    series = (series * rest) + term;
  return {series, shifted};
}

inline IntVector whole_of(Vector shifted) {
  return std::bit_cast<IntVector>(shifted) - std::bit_cast<int32_t>(Power::kRounder);
}

inline Vector two_to(IntVector n) { return std::bit_cast<Vector>((n + 127) << 23); }

// For x up to 88. It is within two units in the last place, keeps NaN, and gives 0 where the
// result would be denormal.
inline Vector exp(Vector x) {
  const auto [factor, shifted] = split_exp(x);
#if LOCKSTEP_LANES == 16
  const __mmask16 is_normal = _mm512_cmp_ps_mask(x, splat(-87), _CMP_NLT_UQ);
  return _mm512_maskz_scalef_ps(is_normal, factor, shifted - Power::kRounder);
#else
  return x < -87.0F ? Vector{} : factor * two_to(whole_of(shifted));
#endif
}

inline Vector sigmoid(Vector x) { return x < -87.0F ? Vector{} : 1 / (1 + exp(-x)); }

// Near zero the sigmoid would cancel, so a series serves there.
inline Vector tanh(Vector x) {
  const Vector square = x * x;
  Vector series = splat(-1382.0F / 155925);
  for (const float term : {62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F})
    series = (series * square) + term;
  return square < 0.16F ? x * series : (2 * sigmoid(2 * x)) - 1;
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
