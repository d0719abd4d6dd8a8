// The loops of reductions and scatters. A reduction carries sums and products of floats in double.

#include <algorithm>
#include <array>
#include <limits>

#include "cpu/kernels/simd/loops.h"
#include "cpu/kernels/simd/numbers.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

using graph::DType;

template <class Term, class Lane, class Combine>
struct Fold {
  static Lane with(Lane lane, Term term) {
    return Combine()(lane, static_cast<Lane>(widened(term)));
  }

  static constexpr Lane neutral() {
    using Limits = std::numeric_limits<Lane>;
    if constexpr (std::is_same_v<Combine, Max>) {
      return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
    } else if constexpr (std::is_same_v<Combine, Min>) {
      return Limits::has_infinity ? Limits::infinity() : Limits::max();
    } else {
      return std::is_same_v<Combine, Add> ? 0 : 1;
    }
  }

  static void start(void* lanes, int64_t count) {
    std::fill_n(static_cast<Lane*>(lanes), count, neutral());
  }

  static void along(void* all, const void* terms, int64_t count, int64_t length, int64_t first,
                    const void* ahead) {
    const auto* term = static_cast<const Term*>(terms);
    for (auto* lanes = static_cast<Lane*>(all); count > 0; --count, lanes += kFoldLanes) {
      const Term* const end = term + length;
      for (int64_t lane = first; lane % kFoldLanes != 0 && term < end; ++lane)
        lanes[lane] = with(lanes[lane], *term++);
      std::array<Lane, kFoldLanes> held;
      std::copy_n(lanes, kFoldLanes, held.begin());
      for (; end - term >= kFoldLanes; term += kFoldLanes) {
        __builtin_prefetch(
            static_cast<const Term*>(ahead) + (term - static_cast<const Term*>(terms)), 0, 2);
#pragma omp simd
        for (int64_t lane = 0; lane < kFoldLanes; ++lane) held[lane] = with(held[lane], term[lane]);
      }
      std::ranges::copy(held, lanes);
      for (int64_t lane = 0; term < end; ++lane) lanes[lane] = with(lanes[lane], *term++);
    }
  }

  // The lanes are one cycle in memory, which the terms run round.
  static void across(void* all, const void* terms, int64_t count, int64_t length, int64_t lane) {
    const auto* term = static_cast<const Term*>(terms);
    for (; length > 0; lane = 0) {
      const int64_t rows = std::min(length, kFoldLanes - lane);
      Lane* const lanes = static_cast<Lane*>(all) + (lane * count);
#pragma omp simd
      for (int64_t i = 0; i < rows * count; ++i) lanes[i] = with(lanes[i], term[i]);
      term += rows * count;
      length -= rows;
    }
  }

  static void finish_along(void* all, int64_t count) {
    for (int64_t row = 0; row < count; ++row) {
      Lane* const lanes = static_cast<Lane*>(all) + (row * kFoldLanes);
      for (int64_t half = kFoldLanes / 2; half > 0; half /= 2) {
        for (int64_t i = 0; i < half; ++i) lanes[i] = Combine()(lanes[i], lanes[i + half]);
      }
      static_cast<Lane*>(all)[row] = lanes[0];
    }
  }

  static Folds in(DType dtype) { return {dtype, start, along, across, finish_along}; }
};

template <class T, class Combine>
Folds accumulating(DType terms) {
  if constexpr (std::is_integral_v<T>) {
    return Fold<std::make_unsigned_t<T>, std::make_unsigned_t<T>, Combine>::in(terms);
  } else if constexpr (Complex<T>) {
    return Fold<T, std::complex<double>, Combine>::in(DType::kC128);
  } else {
    return Fold<T, double, Combine>::in(DType::kF64);
  }
}

template <class T, class Combine>
void scatter(void* to, const void* terms, const int64_t* offsets, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if (offsets[i] == kNowhere) continue;
    T& old = static_cast<T*>(to)[offsets[i]];
    old = narrowed<T>(Combine()(widened(old), widened(static_cast<const T*>(terms)[i])));
  }
}

}  // namespace

ScatterLoop scatter_loop(graph::Combiner given, DType terms) {
  using enum graph::Combiner;
  const graph::Combiner combiner = as_on_numbers(given, terms);
  return with_type(terms, [&]<class T>(T) -> ScatterLoop {
    if constexpr (!Complex<T>) {
      if (combiner == kMax) return scatter<T, Max>;
      if (combiner == kMin) return scatter<T, Min>;
    }
    return combiner == kSum ? scatter<T, Add> : scatter<T, Multiply>;
  });
}

Folds folds(graph::Combiner given, DType terms) {
  using enum graph::Combiner;
  const graph::Combiner combiner = as_on_numbers(given, terms);
  return with_type(terms, [&]<class T>(T) {
    if constexpr (!Complex<T>) {
      if (combiner == kMax) return Fold<T, Wide<T>, Max>::in(math_type(terms));
      if (combiner == kMin) return Fold<T, Wide<T>, Min>::in(math_type(terms));
    }
    return combiner == kSum ? accumulating<T, Add>(terms) : accumulating<T, Multiply>(terms);
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
