// Fused attention, which reads its operands where they lie.

#include "ops/attention.h"

#include "cpu/ops/registry.h"

namespace lockstep::cpu {
namespace {

// `more` are the operands between the scale and the mask.
Values call(const char* kernel, const Heads& heads, const Values& more,
            std::vector<graph::Shape> shapes, bool normalises = false) {
  // Between the op's order of dims and the kernel's, either way.
  const Ints order{0, 2, 1, 3};
  const auto swapped = [&](const Value& x) {
    return heads.heads_are_inner && x.rank() == 4 ? transpose(x, order) : x;
  };
  Values operands{swapped(to_math(heads.q)), swapped(to_math(heads.k)), swapped(to_math(heads.v)),
                  tensor::scalar(heads.scale, DType::kF32)};
  for (const Value& operand : more) operands.push_back(swapped(operand));
  if (heads.mask) {
    Ints dims = heads.mask.dims();
    dims.back() = heads.k.dim(2);
    operands.push_back(broadcast(to_math(heads.mask), dims));
  }
  for (graph::Shape& shape : shapes) {
    if (heads.heads_are_inner && shape.rank() == 4)
      shape = {shape.dtype(), graph::pick(shape.dims(), order)};
  }
  const kernels::AttentionParameters parameters{heads.is_causal, heads.heads_are_inner, normalises};
  Values results = custom_call(kernel, std::move(operands), shapes, encoding::encode(parameters));
  for (Value& result : results) result = swapped(result);
  return results;
}

bool suits_kernel(const Heads& heads) {
  return suits_kernels(heads.q) && heads.dropout == 0 && heads.k.shape() == heads.v.shape();
}

graph::Shape wide_shape(const Value& x) { return x.shape().with(DType::kF32); }

Values attention(const Heads& heads) {
  if (!suits_kernel(heads)) return {};
  return call(kernels::kAttention, heads, {},
              {wide_shape(heads.q), {DType::kF32, graph::IntSpan(heads.q.dims()).first(3)}});
}

Values attention_backward(const Heads& heads, const AttentionGradient& given) {
  if (!suits_kernel(heads)) return {};
  return call(kernels::kAttentionBackward, heads,
              {to_math(given.grad), to_math(given.output), given.log_total},
              {wide_shape(heads.q), wide_shape(heads.k), wide_shape(heads.v)},
              heads.mask && given.has_all_keys);
}

}  // namespace

void specialise_attention(KernelPlatform& platform) {
  platform.specialise(hooks::attention, attention);
  platform.specialise(hooks::attention_backward, attention_backward);
}

}  // namespace lockstep::cpu
