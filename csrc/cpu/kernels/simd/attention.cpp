// Attention for a block of queries at a time, so that the scores stay in the cache and those that
// a mask hides are mostly not computed.

#include <cmath>

#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/matmul.h"
#include "cpu/kernels/simd/random.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

using enum attention_operand::Place;
// The result after the gradients of the first three.
constexpr size_t kScores = 3;

struct Target {
  float* data;
  int64_t stride;
};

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
        index_(index),
        kept_(*call.in(kKept)),
        draws_(call.operands[kDraws]),
        queries(call.operands[kQuery].dims[heads_are_inner_ ? 1 : 2]),
        keys(call.operands[kKey].dims[heads_are_inner_ ? 1 : 2]),
        width(call.operands[kQuery].dims[3]),
        value_width(call.operands[kValue].dims[3]),
        scale(*call.in(kScale)),
        normalises(encoding::decode<AttentionParameters>(call.parameters).normalises),
        query(read(call.operands[kQuery])),
        key(read(call.operands[kKey])),
        value(read(call.operands[kValue])) {
    if (call.operands.size() <= mask_operand) return;
    const std::span<const int64_t> dims = call.operands[mask_operand].dims;
    const int64_t matrix = (index / heads_ % dims[0] * dims[1]) + (index % heads_ % dims[1]);
    mask_ = {call.in(mask_operand) + (matrix * dims[2] * keys), dims[2] == 1 ? 0 : keys};
  }

  // This head's rows from `first` on, in an array that is laid out as the operands are.
  Target rows_in(const Array& array, int64_t first) const {
    const int64_t heads = array.dims[heads_are_inner_ ? 2 : 1];
    const int64_t length = array.dims[heads_are_inner_ ? 1 : 2];
    const int64_t head = index_ / (heads_ / heads);
    const int64_t row = heads_are_inner_
                            ? (((head / heads * length) + first) * heads) + (head % heads)
                            : (head * length) + first;
    return {reinterpret_cast<float*>(array.data) + (row * array.dims[3]),
            (heads_are_inner_ ? heads : 1) * array.dims[3]};
  }
  Matrix read(const Array& array, int64_t first = 0) const {
    const auto [data, stride] = rows_in(array, first);
    return {data, stride};
  }
  // Of a query among those of all heads.
  int64_t number_of(int64_t row) const { return (index_ * queries) + row; }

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

  // What dropout multiplies the weights of query `row` by, or null without it.
  const float* dropout_factors(int64_t row, Span seen) const {
    if (kept_ == 1) return nullptr;
    thread_local Scratch scratch;
    const int64_t length = seen_by(row, seen);
    float* const factors = scratch.take(length);
    draw_uniform(draws_, (number_of(row) * keys) + seen.first, std::span(factors, length));
    along(length, [&, kept = kept_, factor = splat(1 / kept_)](auto part) {
      part.put(factors, part.get(factors) < kept ? factor : Vector{});
    });
    return factors;
  }

 private:
  bool is_causal_;
  bool heads_are_inner_;
  int64_t heads_;
  int64_t index_;
  float kept_;
  Array draws_;
  Matrix mask_{nullptr, 0};

 public:
  const int64_t queries, keys, width, value_width;
  const float scale;
  const bool normalises;
  const Matrix query, key, value;
};

float* take_scores(int64_t count) {
  thread_local Scratch scratch;
  return scratch.take(count);
}

void multiply_into(Target out, Matrix left, Matrix right, Sizes sizes, bool accumulate = false) {
  multiply(left, right, sizes, out.data, out.stride, accumulate);
}

// Turns the products of query `row` into its weights, and returns the log of their total.
float weigh(const Head& head, int64_t row, Span span, float* scores) {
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
  const float* const factors = head.dropout_factors(row, span);
  along(length, [&, share = 1 / sum](auto part) {
    const Vector weights = part.get(scores) * share;
    part.put(scores, factors != nullptr ? weights * part.get(factors) : weights);
  });
  return top + std::log(sum);
}

void attend(const FloatCall& call, const Head& head) {
  for (int64_t first = 0; first < head.queries; first += head.block_rows()) {
    const int64_t rows = std::min(head.block_rows(), head.queries - first);
    const Span span = head.seen_by_block(first, rows);
    const int64_t seen = span.count;
    float* const block = take_scores(rows * seen);
    multiply(head.query.from(first, 0), head.key.from(span.first, 0).transposed(),
             {rows, head.width, seen}, block, seen);
    for (int64_t row = first; row < first + rows; ++row)
      call.out(1)[head.number_of(row)] = weigh(head, row, span, block + ((row - first) * seen));
    multiply_into(head.rows_in(call.results[0], first), {block, seen},
                  head.value.from(span.first, 0), {rows, seen, head.value_width});
  }
}

// Turns the products of query `row` with the keys into its weights after dropout, and those of its
// gradient with the values into the gradient of the former.
void weigh_backward(const FloatCall& call, const Head& head, int64_t row, Span span, float* weights,
                    float* slopes) {
  const int64_t length = head.seen_by(row, span);
  head.finish_scores(weights, row, span);
  const float* const grad = head.read(call.operands[kGrad], row).data;
  const float* const output = head.read(call.operands[kOutput], row).data;
  const float expected =
      sum_along(head.value_width, [&](auto part) { return part.get(grad) * part.get(output); });
  const float sum =
      sum_along(length, [&, log_total = call.in(kLogTotal)[head.number_of(row)]](auto part) {
        const Vector share = exp(part.get(weights) - log_total);
        part.put(weights, share);
        return share;
      });
  const float correction = head.normalises && sum != 0 ? 1 / sum : 1;
  const float* const factors = head.dropout_factors(row, span);
  float* const of_scores = call.results.size() > kScores
                               ? call.out(kScores) + (head.number_of(row) * head.keys) + span.first
                               : nullptr;
  along(length, [&, scale = head.scale](auto part) {
    const Vector share = part.get(weights) * correction;
    const Vector factor = factors != nullptr ? part.get(factors) : splat(1);
    const Vector slope = share * ((part.get(slopes) * factor) - expected);
    if (of_scores != nullptr) part.put(of_scores, slope);
    part.put(weights, share * factor);
    part.put(slopes, slope * scale);
  });
  std::fill(slopes + length, slopes + span.count, 0);
}

// Adds to the gradients of the key and the value.
void attend_backward(const FloatCall& call, const Head& head) {
  for (int64_t first = 0; first < head.queries; first += head.block_rows()) {
    const int64_t rows = std::min(head.block_rows(), head.queries - first);
    const Span span = head.seen_by_block(first, rows);
    const int64_t seen = span.count;
    const Matrix query = head.query.from(first, 0);
    const Matrix key = head.key.from(span.first, 0);
    const Matrix grad = head.read(call.operands[kGrad], first);
    float* const weights = take_scores(2 * rows * seen);
    float* const slopes = weights + (rows * seen);
    multiply(query, key.transposed(), {rows, head.width, seen}, weights, seen);
    multiply(grad, head.value.from(span.first, 0).transposed(), {rows, head.value_width, seen},
             slopes, seen);
    for (int64_t i = 0; i < rows; ++i)
      weigh_backward(call, head, first + i, span, weights + (i * seen), slopes + (i * seen));
    multiply_into(head.rows_in(call.results[kQuery], first), {slopes, seen}, key,
                  {rows, seen, head.width});
    multiply_into(head.rows_in(call.results[kKey], span.first), {slopes, 1, seen}, query,
                  {seen, rows, head.width}, true);
    multiply_into(head.rows_in(call.results[kValue], span.first), {weights, 1, seen}, grad,
                  {seen, rows, head.value_width}, true);
  }
}

}  // namespace

void attention(const FloatCall& call) {
  const std::span<const int64_t> dims = call.results[1].dims;
  call.for_each(dims[0] * dims[1], call.task_count(call.operands[kQuery].size() * 8) > 1,
                [&](int64_t index) { attend(call, Head(call, kPlaceOfMask, index)); });
}

// The heads that share a key are one task, since they add to its gradient.
void attention_backward(const FloatCall& call) {
  const std::span<const int64_t> dims = call.operands[kLogTotal].dims;
  const Head any(call, kPlaceOfMaskInBackward, 0);
  const int64_t tasks = call.operands[kKey].size() / (any.keys * any.width);
  const int64_t sharing = dims[0] * dims[1] / tasks;
  for (size_t i = kKey; i < call.results.size(); ++i)
    std::fill_n(call.out(i), call.results[i].size(), 0);
  call.for_each(tasks, call.task_count(call.operands[kQuery].size() * 16) > 1, [&](int64_t task) {
    for (int64_t index = task * sharing; index < (task + 1) * sharing; ++index)
      attend_backward(call, Head(call, kPlaceOfMaskInBackward, index));
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
