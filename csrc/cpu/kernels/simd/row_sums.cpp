#include "cpu/kernels/simd/loops.h"
#include "cpu/kernels/simd/vector.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// As a formula gives it. The compiler would fuse it with the sum that follows.
[[gnu::always_inline]] inline Vector rounded_product(Vector a, float b) {
  Vector product = a * b;
  asm("" : "+v"(product));
  return product;
}

struct Term {
  float* to;
  const float* from;
  float weight;
};

constexpr int64_t kLine = 16;

// Rows lie anywhere, so each is fetched while that many before it are added.
int64_t lead_for(int64_t width) { return 2 + (64 * kLine / (width + kLine)); }

// With kVectors, a row is that many, and stays in registers while its terms follow each other.
template <bool kHasWeights, int64_t kVectors>
void add_terms(std::span<const Term> terms, int64_t given_width) {
  const int64_t width = kVectors > 0 ? kVectors * kLanes : given_width;
  const auto fetch = [&](const float* row) {
    for (int64_t j = 0; j < std::min(width, 16 * kLine); j += kLine)
      __builtin_prefetch(row + j, 0, 2);
  };
  const int64_t lead = lead_for(width);
  const float* fetched = nullptr;
  std::array<Vector, kVectors> sums{};
  for (int64_t i = -lead; i < std::ssize(terms); ++i) {
    if (i + lead < std::ssize(terms)) {
      const Term& next = terms[i + lead];
      fetch(next.from);
      if (std::exchange(fetched, next.to) != next.to) fetch(next.to);
    }
    if (i < 0) continue;
    const auto [to, from, weight] = terms[i];
    const auto weighed = [weight](Vector row) {
      return kHasWeights ? rounded_product(row, weight) : row;
    };
    if constexpr (kVectors == 0) {
      along(width, [&](auto part) { part.put(to, part.get(to) + weighed(part.get(from))); });
    } else {
      const bool is_held = i > 0 && terms[i - 1].to == to;
#pragma GCC unroll 8
      for (int64_t j = 0; j < kVectors; ++j) {
        if (!is_held) sums[j] = load(to + (j * kLanes));
        sums[j] += weighed(load(from + (j * kLanes)));
        store(to + (j * kLanes), sums[j]);
      }
    }
  }
}

template <bool kHasWeights>
auto* adder_for(int64_t width) {
  switch (width) {
    case kLanes: return add_terms<kHasWeights, 1>;
    case 2 * kLanes: return add_terms<kHasWeights, 2>;
    case 4 * kLanes: return add_terms<kHasWeights, 4>;
    case 8 * kLanes: return add_terms<kHasWeights, 8>;
    default: return add_terms<kHasWeights, 0>;
  }
}

}  // namespace

void add_indexed_rows(RowSums sums, int64_t first, int64_t last) {
  const auto add = (sums.weights != nullptr ? adder_for<true> : adder_for<false>)(sums.width);
  std::array<Term, 512> terms;
  for (int64_t i = 0; i < std::ssize(sums.indices);) {
    size_t count = 0;
    for (; i < std::ssize(sums.indices) && count < terms.size(); ++i) {
      const int64_t row = std::clamp(sums.indices[i], first, last - 1);
      const int64_t place =
          sums.places != nullptr ? std::clamp<int64_t>(sums.places[i], 0, sums.last_place) : i;
      terms[count] = {sums.table + (row * sums.width), sums.source + (place * sums.source_stride),
                      sums.weights != nullptr ? sums.weights[i * sums.weight_step] : 1};
      count += row == sums.indices[i] ? 1 : 0;
    }
    add({terms.data(), count}, sums.width);
  }
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
