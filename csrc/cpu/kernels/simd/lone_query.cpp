#include "cpu/kernels/simd/lone_query.h"

#include <cmath>

#include "cpu/kernels/simd/softmax.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

using enum attention_operand::Place;

// Turns scores into weights that sum to one, and returns the logarithm of what they summed to. A
// row that is masked throughout attends to nothing.
float weigh(float* scores, const float* mask, int64_t keys) {
  if (mask != nullptr)
    along(keys, [&](auto part) { part.put(scores, part.get(scores) + part.get(mask)); });
  const auto [top, sum] = softmax_along(Softmax::kSafe, scores, keys, scores);
  return sum == 0 ? 0 : top + std::log(sum);
}

// Adds a block of weighted values to `sums`, and fetches the next block. Not inlined, so that every
// head gets the same bits.
template <class Element>
[[gnu::noinline]] void add_values(MatrixOf<Element> values, const float* weights, int64_t keys,
                                  int64_t width, float* sums) {
  along(width, [&](auto part) {
    constexpr int64_t kTurns = 4;
    std::array<Vector, kTurns> turns{};
    const auto add = [&](Vector& sum, int64_t key) {
      __builtin_prefetch(values.at(key + kSide, part.offset), 0, 2);
      sum += terms_at(part, values.at(key, 0)) * weights[key];
    };
    int64_t key = 0;
    for (; key + kTurns <= keys; key += kTurns) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < kTurns; ++i) add(turns[i], key + i);
    }
    for (; key < keys; ++key) add(turns.front(), key);
    part.put(sums, part.get(sums) + ((turns[0] + turns[1]) + (turns[2] + turns[3])));
  });
}

// For `count` heads from `first` on, which share their keys and their mask.
template <class Element>
void attend(const Problem& problem, int64_t first, int64_t count) {
  const FloatCall& call = problem.call;
  const int64_t matrix = problem.mask.matrix_of(first / problem.heads, first % problem.heads);
  const auto [begin, end] = problem.mask.keys_of_lone_query(matrix);
  const int64_t keys = end - begin;
  const auto rows_of = [&](size_t place) {
    return problem.key_rows(call.operands[place], first, begin).read<Element>();
  };
  const auto output_of = [&](int64_t i) {
    return problem.query_rows(call.results[0], first + i, 0).target().data;
  };
  thread_local Scratch scratch;
  const Target queries{scratch.take(count * (problem.width + keys)), problem.width};
  const Target scores{queries.at(count), keys};
  for (int64_t i = 0; i < count; ++i) {
    const float* query = problem.query_rows(call.operands[kQuery], first + i, 0).read<float>().data;
    along(problem.width,
          [&](auto part) { part.put(queries.at(i), part.get(query) * problem.scale); });
  }
  if (keys > 0) {
    multiply_thin(queries.read(), rows_of(kKey).transposed(), {count, problem.width, keys},
                  scores.data, keys, 1);
  }
  for (int64_t i = 0; i < count; ++i) {
    call.out(1)[first + i] = weigh(scores.at(i), problem.mask.first_row(matrix, begin), keys);
    std::fill_n(output_of(i), problem.value_width, 0);
  }
  const MatrixOf<Element> values = rows_of(kValue);
  for (int64_t key = 0; key < keys; key += kSide) {
    for (int64_t i = 0; i < count; ++i) {
      add_values(values.from(key, 0), scores.at(i) + key, std::min(kSide, keys - key),
                 problem.value_width, output_of(i));
    }
  }
}

}  // namespace

void attend_with_lone_queries(const Problem& problem) {
  const Array& key = problem.call.operands[kKey];
  const int64_t sharing = problem.mask.differs_between_heads() ? 1 : problem.sharing_of(key);
  const int64_t most = even_block(sharing, kThin);
  const int64_t shares = parts(sharing, most);
  const auto attend_to = key.dtype == graph::DType::kBF16  ? attend<BFloat16>
                         : key.dtype == graph::DType::kF16 ? attend<Half>
                                                           : attend<float>;
  // It is a pass over memory, more than a product.
  const bool is_shared = problem.call.task_count(key.size()) > 1;
  problem.call.for_each(problem.head_count() / sharing * shares, is_shared, [&](int64_t task) {
    const int64_t first = task % shares * most;
    attend_to(problem, (task / shares * sharing) + first, std::min(most, sharing - first));
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
