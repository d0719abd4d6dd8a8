// Fused attention, which reads its operands where they lie.

#include "ops/attention.h"

#include "cpu/ops/registry.h"

namespace lockstep::cpu {
namespace {

// `more` are the operands between the scale and the mask.
Values call(const char* kernel, const Heads& heads, const Values& more,
            std::vector<graph::Shape> shapes) {
  // Between the op's order of dims and the kernel's, either way.
  const Ints order{0, 2, 1, 3};
  const auto swapped = [&](const Value& x) {
    return heads.heads_are_inner && x.rank() == 4 ? transpose(x, order) : x;
  };
  Values operands{swapped(heads.q), swapped(heads.k), swapped(heads.v), heads.scale};
  for (const Value& operand : more) operands.push_back(swapped(operand));
  if (heads.mask) {
    Ints dims = graph::joined(Ints(4 - heads.mask.rank(), 1), heads.mask.dims());
    dims.back() = heads.k.dim(2);
    operands.push_back(broadcast(heads.mask, dims));
  }
  for (graph::Shape& shape : shapes) {
    if (heads.heads_are_inner && shape.rank() == 4)
      shape = {shape.dtype(), graph::pick(shape.dims(), order)};
  }
  const kernels::AttentionParameters parameters{heads.is_causal, heads.heads_are_inner};
  Values results = custom_call(kernel, std::move(operands), shapes, encoding::encode(parameters));
  for (Value& result : results) result = swapped(result);
  return results;
}

Values attention(const Heads& heads) {
  if (!suits_kernels(heads.q)) return {};
  return call(kernels::kAttention, heads, {},
              {heads.q.shape(), {DType::kF32, graph::IntSpan(heads.q.dims()).first(3)}});
}

Values attention_backward(const Heads& heads, const Value& grad, const Value& output,
                          const Value& log_total) {
  if (!suits_kernels(heads.q)) return {};
  return call(kernels::kAttentionBackward, heads, {grad, to_math(output), log_total},
              {heads.q.shape(), heads.k.shape(), heads.v.shape()});
}

}  // namespace

void specialise_attention(KernelPlatform& platform) {
  platform.specialise(hooks::attention, attention);
  platform.specialise(hooks::attention_backward, attention_backward);
}

}  // namespace lockstep::cpu
