// Attention for a block of queries at a time, so that the scores stay in the cache and those that
// a causal mask hides are mostly not computed.

#include <cmath>

#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/matmul.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

enum Operand : uint8_t { kQuery, kKey, kValue, kScale, kGrad, kOutput, kLogTotal };

// One head of one sample.
class Head {
 public:
  Head(const FloatCall& call, size_t mask_operand, int64_t index)
      : is_causal_(encoding::decode<AttentionParameters>(call.parameters).is_causal),
        heads_are_inner_(encoding::decode<AttentionParameters>(call.parameters).heads_are_inner),
        heads_(call.operands[kQuery].dims[heads_are_inner_ ? 2 : 1]),
        index_(index),
        queries(call.operands[kQuery].dims[heads_are_inner_ ? 1 : 2]),
        keys(call.operands[kKey].dims[heads_are_inner_ ? 1 : 2]),
        width(call.operands[kQuery].dims[3]),
        stride(heads_are_inner_ ? heads_ * width : width),
        scale(*call.in(kScale)),
        query{of(call.in(kQuery), queries), stride},
        key{of(call.in(kKey), keys), stride},
        value{of(call.in(kValue), keys), stride} {
    if (call.operands.size() <= mask_operand) return;
    const std::span<const int64_t> dims = call.operands[mask_operand].dims;
    const int64_t matrix = (index / heads_ % dims[0] * dims[1]) + (index % heads_ % dims[1]);
    mask_ = {call.in(mask_operand) + (matrix * dims[2] * keys), dims[2] == 1 ? 0 : keys};
  }

  // This head's first row in an array of `length` positions.
  template <class Number>
  Number* of(Number* data, int64_t length) const {
    if (!heads_are_inner_) return data + (index_ * length * width);
    return data + (((index_ / heads_ * length * heads_) + (index_ % heads_)) * width);
  }

  int64_t block_rows() const {
    constexpr int64_t kMost = 32 * kTileRows;
    return is_causal_ ? std::clamp(round_up(queries / 4, kTileRows), 8 * kTileRows, kMost) : kMost;
  }

  int64_t seen_by(int64_t row) const { return is_causal_ ? std::min(row + 1, keys) : keys; }

  // Scales and masks the products of query `row`, and zeroes those up to `end` that it cannot see.
  void finish_scores(float* scores, int64_t row, int64_t end) const {
    const float* mask = mask_.data != nullptr ? mask_.at(row, 0) : nullptr;
    along(seen_by(row), [&](auto part) {
      const Vector scaled = part.get(scores) * scale;
      part.put(scores, mask != nullptr ? scaled + part.get(mask) : scaled);
    });
    std::fill(scores + seen_by(row), scores + end, 0);
  }

 private:
  bool is_causal_;
  bool heads_are_inner_;
  int64_t heads_;
  int64_t index_;
  Matrix mask_{};

 public:
  const int64_t queries, keys, width, stride;
  const float scale;
  const Matrix query, key, value;
};

float* take_scores(int64_t count) {
  thread_local Scratch scratch;
  return scratch.take(count);
}

void attend(const Head& head, float* output, float* log_totals) {
  for (int64_t first = 0; first < head.queries; first += head.block_rows()) {
    const int64_t rows = std::min(head.block_rows(), head.queries - first);
    const int64_t seen = head.seen_by(first + rows - 1);
    float* const block = take_scores(rows * seen);
    multiply(head.query.from(first, 0), head.key.transposed(), {rows, head.width, seen}, block,
             seen);
    for (int64_t row = first; row < first + rows; ++row) {
      float* const scores = block + ((row - first) * seen);
      const int64_t length = head.seen_by(row);
      head.finish_scores(scores, row, seen);
      // A row that is masked throughout attends to nothing.
      float top = greatest(scores, length);
      if (top == -kInfinity) top = 0;
      float sum = sum_along(length, [&](auto part) {
        const Vector weights = exp(part.get(scores) - top);
        part.put(scores, weights);
        return weights;
      });
      if (sum == 0) sum = 1;
      along(length,
            [&, share = 1 / sum](auto part) { part.put(scores, part.get(scores) * share); });
      log_totals[row] = top + std::log(sum);
    }
    multiply({block, seen}, head.value, {rows, seen, head.width}, output + (first * head.stride),
             head.stride);
  }
}

void attend_backward(const FloatCall& call, const Head& head, const float* log_totals) {
  const Matrix grad{head.of(call.in(kGrad), head.queries), head.stride};
  const Matrix output{head.of(call.in(kOutput), head.queries), head.stride};
  float* const grad_query = head.of(call.out(kQuery), head.queries);
  float* const grad_key = head.of(call.out(kKey), head.keys);
  float* const grad_value = head.of(call.out(kValue), head.keys);
  for (int64_t row = 0; row < head.keys; ++row) {
    for (float* sums : {grad_key, grad_value})
      std::fill_n(sums + (row * head.stride), head.width, 0);
  }
  for (int64_t first = 0; first < head.queries; first += head.block_rows()) {
    const int64_t rows = std::min(head.block_rows(), head.queries - first);
    const int64_t seen = head.seen_by(first + rows - 1);
    float* const weights = take_scores(2 * rows * seen);
    float* const slopes = weights + (rows * seen);
    const Sizes across{rows, head.width, seen};
    multiply(head.query.from(first, 0), head.key.transposed(), across, weights, seen);
    multiply(grad.from(first, 0), head.value.transposed(), across, slopes, seen);
    for (int64_t row = first; row < first + rows; ++row) {
      float* const weight = weights + ((row - first) * seen);
      float* const slope = slopes + ((row - first) * seen);
      head.finish_scores(weight, row, seen);
      const float expected = sum_along(head.width, [&](auto part) {
        return part.get(grad.at(row, 0)) * part.get(output.at(row, 0));
      });
      along(head.seen_by(row), [&, log_total = log_totals[row]](auto part) {
        const Vector share = exp(part.get(weight) - log_total);
        part.put(weight, share);
        part.put(slope, share * (part.get(slope) - expected) * head.scale);
      });
      std::fill(slope + head.seen_by(row), slope + seen, 0);
    }
    multiply({slopes, seen}, head.key, {rows, seen, head.width}, grad_query + (first * head.stride),
             head.stride);
    const Sizes down{seen, rows, head.width};
    multiply({slopes, 1, seen}, head.query.from(first, 0), down, grad_key, head.stride, true);
    multiply({weights, 1, seen}, grad.from(first, 0), down, grad_value, head.stride, true);
  }
}

}  // namespace

void attention(const FloatCall& call) {
  const std::span<const int64_t> dims = call.results[1].dims;
  call.for_each(
      dims[0] * dims[1], call.task_count(call.operands[kQuery].size() * 8) > 1, [&](int64_t index) {
        const Head head(call, kScale + 1, index);
        attend(head, head.of(call.out(0), head.queries), call.out(1) + (index * head.queries));
      });
}

void attention_backward(const FloatCall& call) {
  const std::span<const int64_t> dims = call.operands[kLogTotal].dims;
  call.for_each(dims[0] * dims[1], call.task_count(call.operands[kQuery].size() * 16) > 1,
                [&](int64_t index) {
                  const Head head(call, kLogTotal + 1, index);
                  attend_backward(call, head, call.in(kLogTotal) + (index * head.queries));
                });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
