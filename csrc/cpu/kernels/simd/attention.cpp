// Attention for a block of queries at a time, so that the scores stay in the cache and those that
// a mask hides are mostly not computed.

#include <cmath>

#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/matmul.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

enum Operand : uint8_t { kQuery, kKey, kValue, kScale, kGrad, kOutput, kLogTotal };

struct Span {
  int64_t first;
  int64_t count;
};

bool is_visible(float mask) { return mask != -kInfinity; }

// Of one vector's worth.
bool are_hidden(const float* mask) {
  int visible = 0;
  for (int64_t i = 0; i < kLanes; ++i) visible += is_visible(mask[i]) ? 1 : 0;
  return visible == 0;
}

// One head of one sample.
class Head {
 public:
  Head(const FloatCall& call, size_t mask_operand, int64_t index)
      : is_causal_(encoding::decode<AttentionParameters>(call.parameters).is_causal),
        heads_are_inner_(encoding::decode<AttentionParameters>(call.parameters).heads_are_inner),
        heads_(call.operands[kQuery].dims[heads_are_inner_ ? 2 : 1]),
        key_heads_(call.operands[kKey].dims[heads_are_inner_ ? 2 : 1]),
        index_(index),
        queries(call.operands[kQuery].dims[heads_are_inner_ ? 1 : 2]),
        keys(call.operands[kKey].dims[heads_are_inner_ ? 1 : 2]),
        width(call.operands[kQuery].dims[3]),
        stride(heads_are_inner_ ? heads_ * width : width),
        key_stride(heads_are_inner_ ? key_heads_ * width : width),
        scale(*call.in(kScale)),
        query{among_queries(call.in(kQuery)), stride},
        key{among_keys(call.in(kKey)), key_stride},
        value{among_keys(call.in(kValue)), key_stride} {
    if (call.operands.size() <= mask_operand) return;
    const std::span<const int64_t> dims = call.operands[mask_operand].dims;
    const int64_t matrix = (index / heads_ % dims[0] * dims[1]) + (index % heads_ % dims[1]);
    mask_ = {call.in(mask_operand) + (matrix * dims[2] * keys), dims[2] == 1 ? 0 : keys};
  }

  // This head's first row in an array that is shaped like the queries, or like the keys.
  template <class Number>
  Number* among_queries(Number* data) const {
    return data + start_of(index_, heads_, queries);
  }
  template <class Number>
  Number* among_keys(Number* data) const {
    return data + start_of(index_ / (heads_ / key_heads_), key_heads_, keys);
  }

  int64_t block_rows() const {
    constexpr int64_t kMost = 32 * kTileRows;
    const bool hides_keys = is_causal_ || mask_.row_stride != 0;
    return hides_keys ? std::clamp(round_up(queries / 4, kTileRows), 8 * kTileRows, kMost) : kMost;
  }

  // The keys outside these are hidden from all of those queries. There is at least one.
  Span seen_by_block(int64_t first, int64_t rows) const {
    const int64_t most = is_causal_ ? std::min(first + rows, keys) : keys;
    if (mask_.data == nullptr || is_causal_) return {0, most};
    int64_t begin = most - 1;
    int64_t end = 0;
    for (int64_t row = mask_.row_stride == 0 ? first + rows - 1 : first; row < first + rows;
         ++row) {
      const float* mask = mask_.at(row, 0);
      begin = std::find_if(mask, mask + begin, is_visible) - mask;
      int64_t last = most;
      while (last - kLanes > end && are_hidden(mask + last - kLanes)) last -= kLanes;
      end = std::max(end, last);
    }
    return {begin, std::max<int64_t>(end - begin, 1)};
  }

  // How many of the block's keys a causal mask leaves to query `row`.
  int64_t seen_by(int64_t row, Span seen) const {
    return is_causal_ ? std::min(row + 1, seen.count) : seen.count;
  }

  // Scales and masks the products of query `row`, and zeroes those that it cannot see.
  void finish_scores(float* scores, int64_t row, Span seen) const {
    const float* mask = mask_.data != nullptr ? mask_.at(row, seen.first) : nullptr;
    along(seen_by(row, seen), [&](auto part) {
      const Vector scaled = part.get(scores) * scale;
      part.put(scores, mask != nullptr ? scaled + part.get(mask) : scaled);
    });
    std::fill(scores + seen_by(row, seen), scores + seen.count, 0);
  }

 private:
  int64_t start_of(int64_t head, int64_t heads, int64_t length) const {
    if (!heads_are_inner_) return head * length * width;
    return ((head / heads * length * heads) + (head % heads)) * width;
  }

  bool is_causal_;
  bool heads_are_inner_;
  int64_t heads_;
  int64_t key_heads_;
  int64_t index_;
  Matrix mask_{nullptr, 0};

 public:
  const int64_t queries, keys, width, stride, key_stride;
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
    const Span span = head.seen_by_block(first, rows);
    const int64_t seen = span.count;
    float* const block = take_scores(rows * seen);
    multiply(head.query.from(first, 0), head.key.from(span.first, 0).transposed(),
             {rows, head.width, seen}, block, seen);
    for (int64_t row = first; row < first + rows; ++row) {
      float* const scores = block + ((row - first) * seen);
      const int64_t length = head.seen_by(row, span);
      head.finish_scores(scores, row, span);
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
    multiply({block, seen}, head.value.from(span.first, 0), {rows, seen, head.width},
             output + (first * head.stride), head.stride);
  }
}

// Adds to the gradients of the key and the value.
void attend_backward(const FloatCall& call, const Head& head, const float* log_totals) {
  const Matrix grad{head.among_queries(call.in(kGrad)), head.stride};
  const Matrix output{head.among_queries(call.in(kOutput)), head.stride};
  const bool normalises = encoding::decode<AttentionParameters>(call.parameters).normalises;
  float* const grad_query = head.among_queries(call.out(kQuery));
  for (int64_t first = 0; first < head.queries; first += head.block_rows()) {
    const int64_t rows = std::min(head.block_rows(), head.queries - first);
    const Span span = head.seen_by_block(first, rows);
    const int64_t seen = span.count;
    const Matrix key = head.key.from(span.first, 0);
    float* const grad_key = head.among_keys(call.out(kKey)) + (span.first * head.key_stride);
    float* const grad_value = head.among_keys(call.out(kValue)) + (span.first * head.key_stride);
    float* const weights = take_scores(2 * rows * seen);
    float* const slopes = weights + (rows * seen);
    const Sizes across{rows, head.width, seen};
    multiply(head.query.from(first, 0), key.transposed(), across, weights, seen);
    multiply(grad.from(first, 0), head.value.from(span.first, 0).transposed(), across, slopes,
             seen);
    for (int64_t row = first; row < first + rows; ++row) {
      float* const weight = weights + ((row - first) * seen);
      float* const slope = slopes + ((row - first) * seen);
      head.finish_scores(weight, row, span);
      const float expected = sum_along(head.width, [&](auto part) {
        return part.get(grad.at(row, 0)) * part.get(output.at(row, 0));
      });
      const float sum =
          sum_along(head.seen_by(row, span), [&, log_total = log_totals[row]](auto part) {
            const Vector share = exp(part.get(weight) - log_total);
            part.put(weight, share);
            return share;
          });
      along(head.seen_by(row, span), [&, factor = normalises && sum != 0 ? 1 / sum : 1](auto part) {
        const Vector share = part.get(weight) * factor;
        part.put(weight, share);
        part.put(slope, share * (part.get(slope) - expected) * head.scale);
      });
      std::fill(slope + head.seen_by(row, span), slope + seen, 0);
    }
    multiply({slopes, seen}, key, {rows, seen, head.width}, grad_query + (first * head.stride),
             head.stride);
    const Sizes down{seen, rows, head.width};
    multiply({slopes, 1, seen}, head.query.from(first, 0), down, grad_key, head.key_stride, true);
    multiply({weights, 1, seen}, grad.from(first, 0), down, grad_value, head.key_stride, true);
  }
}

}  // namespace

void attention(const FloatCall& call) {
  const std::span<const int64_t> dims = call.results[1].dims;
  call.for_each(
      dims[0] * dims[1], call.task_count(call.operands[kQuery].size() * 8) > 1, [&](int64_t index) {
        const Head head(call, kScale + 1, index);
        attend(head, head.among_queries(call.out(0)), call.out(1) + (index * head.queries));
      });
}

// The heads that share a key are one task, since they add to its gradient.
void attention_backward(const FloatCall& call) {
  const std::span<const int64_t> dims = call.operands[kLogTotal].dims;
  const Head any(call, kLogTotal + 1, 0);
  const int64_t tasks = call.operands[kKey].size() / (any.keys * any.width);
  const int64_t sharing = dims[0] * dims[1] / tasks;
  for (const Operand sums : {kKey, kValue})
    std::fill_n(call.out(sums), call.results[sums].size(), 0);
  call.for_each(tasks, call.task_count(call.operands[kQuery].size() * 16) > 1, [&](int64_t task) {
    for (int64_t index = task * sharing; index < (task + 1) * sharing; ++index) {
      const Head head(call, kLogTotal + 1, index);
      attend_backward(call, head, call.in(kLogTotal) + (index * head.queries));
    }
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
