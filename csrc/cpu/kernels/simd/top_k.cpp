// The first of a row's elements in sorted order. If they are few, the others are not sorted.

#include <numeric>
#include <vector>

#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/vector.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

constexpr int64_t kBlock = 32;
constexpr int64_t kFew = 64;

// Ascends as the numbers do, with both zeros equal and NaN last. Denormals keep their order.
int32_t rank_of(float x) {
  const auto bits = std::bit_cast<int32_t>(x);
  const int32_t size = bits & INT32_MAX;
  if (size > std::bit_cast<int32_t>(kInfinity)) return INT32_MAX;
  return bits < 0 ? -size : size;
}

// A candidate is its rank and then its place, in one number.
int64_t candidate(int32_t rank, int64_t place) { return (int64_t{rank} << 32) + place; }

// Each goes straight to its place, with no branch to be mispredicted.
void sort_few(std::span<const float> row, int32_t sign, int64_t* candidates) {
  std::array<int64_t, kFew> given;
  const auto all = std::span(given).first(row.size());
  for (int64_t i = 0; i < std::ssize(row); ++i) given[i] = candidate(sign * rank_of(row[i]), i);
  for (const int64_t each : all) {
    int64_t earlier = 0;
    for (const int64_t other : all) earlier += other < each ? 1 : 0;
    candidates[earlier] = each;
  }
}

// By each byte of the ranks in turn. It takes room for twice the row.
void sort_many(std::span<const float> row, int32_t sign, int64_t* candidates) {
  const auto digit = [](int64_t each, size_t byte) {
    return static_cast<uint8_t>((each ^ INT64_MIN) >> (32 + (8 * byte)));
  };
  std::array<std::array<uint32_t, 256>, sizeof(int32_t)> starts{};
  for (int64_t i = 0; i < std::ssize(row); ++i) {
    candidates[i] = candidate(sign * rank_of(row[i]), i);
    for (size_t byte = 0; byte < starts.size(); ++byte) ++starts[byte][digit(candidates[i], byte)];
  }
  int64_t* other = candidates + row.size();
  for (size_t byte = 0; byte < starts.size(); ++byte, std::swap(candidates, other)) {
    std::exclusive_scan(starts[byte].begin(), starts[byte].end(), starts[byte].begin(), 0U);
    for (const int64_t each : std::span(candidates, row.size()))
      other[starts[byte][digit(each, byte)]++] = each;
  }
}

// The least `count` end up first. It takes room for twice as many, and a block.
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
      *end = candidate(ranks[i], first + i);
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
  const int64_t rows = call.results[0].size() / count;
  const bool selects = length > kFew && 8 * count < length;
  const int64_t tasks = call.task_count(rows * length);
  call.for_each(tasks, tasks > 1, [&](int64_t task) {
    std::vector<int64_t> candidates;
    for (int64_t row = rows * task / tasks; row < rows * (task + 1) / tasks; ++row) {
      const std::span x(call.in(0) + (row * length), length);
      candidates.resize(selects ? (2 * count) + kBlock : 2 * length);
      if (selects) {
        select(x, sign, count, candidates.data());
      } else {
        (length > kFew ? sort_many : sort_few)(x, sign, candidates.data());
      }
      for (int64_t i = 0; i < count; ++i) {
        const int64_t place = candidates[i] & UINT32_MAX;
        call.out(0)[(row * count) + i] = x[place];
        call.out<int64_t>(1)[(row * count) + i] = place;
      }
    }
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
