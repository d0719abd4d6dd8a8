// The first few of a row's elements in sorted order, without sorting the others.

#include <vector>

#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/vector.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

constexpr int64_t kBlock = 32;

// Ascends as the numbers do, with both zeros equal and NaN last. Denormals keep their order.
int32_t rank_of(float x) {
  const auto bits = std::bit_cast<int32_t>(x);
  const int32_t size = bits & INT32_MAX;
  if (size > std::bit_cast<int32_t>(kInfinity)) return INT32_MAX;
  return bits < 0 ? -size : size;
}

// A candidate is its rank and then its place, in one number. The least `count` end up first.
void select(std::span<const float> row, int32_t sign, int64_t count, int64_t* candidates) {
  int64_t* end = candidates;
  int64_t bar = INT64_MAX;
  const auto keep_the_best = [&] {
    std::nth_element(candidates, candidates + count - 1, end);
    end = candidates + count;
    bar = end[-1] >> 32;
  };
  std::array<int32_t, kBlock> ranks{};
  for (int64_t first = 0; first < std::ssize(row); first += kBlock) {
    const int64_t length = std::min(kBlock, std::ssize(row) - first);
    int32_t best = INT32_MAX;
    for (int64_t i = 0; i < length; ++i) {
      ranks[i] = sign * rank_of(row[first + i]);
      best = std::min(best, ranks[i]);
    }
    if (best >= bar) continue;
    for (int64_t i = 0; i < length; ++i) {
      *end = (int64_t{ranks[i]} << 32) + first + i;
      end += ranks[i] < bar ? 1 : 0;
    }
    if (end - candidates >= 2 * count) keep_the_best();
  }
  keep_the_best();
  std::sort(candidates, end);
}

}  // namespace

void top_k(const FloatCall& call) {
  const int32_t sign = encoding::decode<bool>(call.parameters) ? -1 : 1;
  const int64_t length = call.operands[0].dims.back();
  const int64_t count = call.results[0].dims.back();
  call.for_each_row(call.results[0].size() / count, length, [&](int64_t row) {
    thread_local std::vector<int64_t> candidates;
    candidates.resize((2 * count) + kBlock);
    const std::span x(call.in(0) + (row * length), length);
    select(x, sign, count, candidates.data());
    for (int64_t i = 0; i < count; ++i) {
      const int64_t place = candidates[i] & UINT32_MAX;
      call.out(0)[(row * count) + i] = x[place];
      call.out<int64_t>(1)[(row * count) + i] = place;
    }
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
