// Fused attention, which reads its operands where they lie.

#include "ops/attention.h"

#include "cpu/ops/patterns.h"
#include "cpu/ops/registry.h"

namespace lockstep::cpu {
namespace {

// `more` are the operands between the draws and the mask.
Values call(const char* kernel, const Heads& heads, const Values& more,
            std::vector<graph::Shape> shapes, bool normalises = false) {
  using enum kernels::attention_operand::Place;
  const kernels::AttentionParameters parameters{heads.is_causal, heads.heads_are_inner,
                                                heads.key_heads_are_inner, normalises};
  // Between the op's order of dims and the kernel's, either way. Results are in the order of the
  // first operands, except for the scores' gradient.
  const auto order = [&](size_t place, int64_t rank) {
    return parameters.has_heads_inner(place) && rank == 4 ? Ints{0, 2, 1, 3}
                                                          : graph::range(0, rank);
  };
  const Value k = before_repeating_heads(heads.k);
  const Value v = k ? before_repeating_heads(heads.v) : Value();
  const bool are_repeated = v && v.dim(1) == k.dim(1);
  Values operands{heads.q,
                  are_repeated ? k : heads.k,
                  are_repeated ? v : heads.v,
                  tensor::scalar(heads.scale, DType::kF32),
                  tensor::scalar(1 - heads.dropout, DType::kF32),
                  heads.dropout != 0 ? heads.draws : constant(DType::kU64, 0)};
  operands.insert(operands.end(), more.begin(), more.end());
  // A few queries would leave most of a vector of pairs empty.
  constexpr int64_t kFewestQueries = 8;
  const bool stays_narrow = heads.q.dtype() == DType::kBF16 && has_bfloat16_products() &&
                            heads.q.dim(2) >= kFewestQueries;
  const bool reads_any_cache = more.empty() && heads.q.dim(2) == 1 && heads.dropout == 0;
  for (size_t i = 0; i < operands.size(); ++i) {
    const bool stays = stays_narrow || (reads_any_cache && (i == kKey || i == kValue));
    operands[i] =
        transpose(stays ? operands[i] : to_math(operands[i]), order(i, operands[i].rank()));
  }
  if (heads.mask) {
    Ints dims = heads.mask.dims();
    dims.back() = heads.k.dim(2);
    operands.push_back(broadcast(to_math(heads.mask), dims));
  }
  const size_t swapped_count = std::min<size_t>(shapes.size(), kValue + 1);
  for (size_t i = 0; i < swapped_count; ++i)
    shapes[i] = {DType::kF32, graph::pick(shapes[i].dims(), order(i, shapes[i].rank()))};
  Values results = custom_call(kernel, std::move(operands), shapes, encoding::encode(parameters));
  for (size_t i = 0; i < swapped_count; ++i)
    results[i] = transpose(results[i], order(i, results[i].rank()));
  return results;
}

// A device's part of a call would not know which scores it has.
bool suits_kernel(const Heads& heads, bool is_for_mask = false) {
  return suits_kernels(heads.q) &&
         !((heads.dropout != 0 || is_for_mask) && runtime::platform().settings().partitions);
}

// With that many elements for each query, or else one.
graph::Shape per_query(const Heads& heads, const Ints& length = {}) {
  return {DType::kF32, graph::joined(graph::IntSpan(heads.q.dims()).first(3), length)};
}

graph::Shape wide_shape(const Value& x) { return x.shape().with(DType::kF32); }

Values attention(const Heads& heads) {
  if (!suits_kernel(heads)) return {};
  return call(kernels::kAttention, heads, {},
              {per_query(heads, {heads.v.dim(3)}), per_query(heads)});
}

Values attention_backward(const Heads& heads, const AttentionGradient& given) {
  if (!suits_kernel(heads, given.is_for_mask)) return {};
  std::vector shapes{wide_shape(heads.q), wide_shape(heads.k), wide_shape(heads.v)};
  if (given.is_for_mask) shapes.push_back(per_query(heads, {heads.k.dim(2)}));
  Values results =
      call(kernels::kAttentionBackward, heads, {given.grad, given.output, given.log_total},
           std::move(shapes), heads.mask && given.has_all_keys);
  if (given.is_for_mask) results.back() = summed_for_mask(heads, results.back());
  return results;
}

}  // namespace

void specialise_attention(KernelPlatform& platform) {
  platform.specialise(hooks::attention, attention);
  platform.specialise(hooks::attention_backward, attention_backward);
}

}  // namespace lockstep::cpu
