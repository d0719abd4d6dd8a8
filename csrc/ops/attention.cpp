// Scaled dot-product attention.
//
// Where eager would use its fused CPU op, so do we, since that op has a gradient formula and saves
// only a vector for each row. The other cases take PyTorch's decomposition into matrix products.

#include "ops/attention.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "ops/hooks.h"

namespace lockstep::ops {
namespace {

// Operands are [batch, head, position, feature].
constexpr int64_t kBatchRank = 2;
constexpr int64_t kRows = 2;
constexpr int64_t kColumns = 3;

bool is_fusable(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask) {
  const auto matches = [&](const Tensor& x) {
    return x.is_xla() && x.dim() == 4 && x.numel() > 0 && x.dtype() == query.dtype() &&
           x.size(0) == query.size(0) && x.size(1) == query.size(1) && x.size(3) == query.size(3);
  };
  if (query.dim() != 4 || !query.is_floating_point() || !matches(query) || !matches(key) ||
      !matches(value) || key.size(2) != value.size(2)) {
    return false;
  }
  return !mask.defined() || ((mask.dim() == 2 || mask.dim() == 4) &&
                             (mask.dtype() == query.dtype() || mask.scalar_type() == at::kBool) &&
                             at::is_expandable_to(mask.sizes(), {query.size(0), query.size(1),
                                                                 query.size(2), key.size(2)}));
}

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value,
                 const optional<Tensor>& given_mask, double dropout, bool causal,
                 optional<double> scale, bool grouped_heads) {
  Tensor mask = given_mask.value_or(Tensor());
  const auto is_packed = [](const Tensor& x) {
    return !x.unsafeGetTensorImpl()->has_symbolic_sizes_strides() && x.dim() > 0 &&
           x.stride(-1) == 1;
  };
  const bool is_subclass = query.key_set().has(c10::DispatchKey::Python);
  if (!is_packed(query) || !is_packed(key) || !is_packed(value) || dropout != 0 ||
      (mask.defined() && (causal || mask.requires_grad() || is_subclass)) ||
      !at::globalContext().userEnabledFlashSDP() || !is_fusable(query, key, value, mask) ||
      (is_subclass && causal && query.size(kRows) != key.size(kRows))) {
    return at::native::scaled_dot_product_attention(query, key, value, given_mask, dropout, causal,
                                                    scale, grouped_heads);
  }
  // DTensor and context_parallel can shard the GPU's op alone, which is a rule here.
  if (is_subclass) {
    return std::get<0>(
        at::_scaled_dot_product_flash_attention(query, key, value, 0, causal, false, scale));
  }
  if (mask.defined() && mask.scalar_type() == at::kBool) {
    mask = at::zeros_like(mask, query.scalar_type()).masked_fill_(mask.logical_not(), -INFINITY);
  }
  return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(
      query, key, value, 0, causal, mask.defined() ? optional(mask) : std::nullopt, scale));
}

Heads heads_of(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
               double dropout, bool causal, optional<double> scale) {
  require(dropout == 0, "attention with dropout");
  require(is_fusable(query, key, value, mask) && (!mask.defined() || mask.is_floating_point()),
          kShapesOrDTypes);
  const Value q = to_math(tensor::read(query));
  return {.q = q,
          .k = to_math(tensor::read(key)),
          .v = to_math(tensor::read(value)),
          .mask = mask.defined() ? to_math(tensor::read(mask)) : Value(),
          .scale = scale ? tensor::scalar(*scale, q.dtype())
                         : constant_like(q, 1 / std::sqrt(static_cast<double>(q.dim(kColumns)))),
          .is_causal = causal,
          .heads_are_inner = query.stride(1) < query.stride(kRows)};
}

Value scores_of(const Heads& heads) {
  Value products = dot(heads.q, heads.k, kBatchRank, kColumns, kColumns) * heads.scale;
  if (heads.mask) products = products + broadcast(heads.mask, products.dims());
  if (!heads.is_causal) return products;
  const graph::Shape grid = products.shape().with(DType::kI32);
  return select(iota(grid, kColumns) <= iota(grid, kRows), products, lowest(products.dtype()));
}

Values fused_attention(Outputs& out, const Tensor& query, const Tensor& key, const Tensor& value,
                       double dropout, bool causal, const Tensor& mask, optional<double> scale) {
  const Heads heads = heads_of(query, key, value, mask, dropout, causal, scale);
  out.declare_like(0, query, at::MemoryFormat::Preserve);
  if (Values results = hooks::attention(heads); !results.empty()) return results;
  const Ints row{kColumns};
  const Value scores = scores_of(heads);
  Value top = reduce(graph::Combiner::kMax, scores, row);
  // A row that is masked throughout attends to nothing.
  const Value is_empty = top == lowest(top.dtype());
  top = select(is_empty, 0, top);
  const Value weights = exp(scores - unreduce(top, scores, row));
  const Value total = select(is_empty, 1, sum(weights, row));
  const Value mixed = dot(weights, heads.v, kBatchRank, kColumns, kRows);
  return {mixed / unreduce(total, mixed, row), top + log(total)};
}

Values fused_attention_backward(Outputs& out, const Value& grad_output, const Tensor& query,
                                const Tensor& key, const Tensor& value, const Value& output,
                                const Value& log_total, double dropout, bool causal,
                                const Tensor& mask, optional<double> scale) {
  const Heads heads = heads_of(query, key, value, mask, dropout, causal, scale);
  const Value grad = to_math(grad_output);
  require(grad.shape() == heads.q.shape() && output.shape() == grad_output.shape() &&
              log_total.shape() == graph::Shape(grad.dtype(), query.sizes().slice(0, 3)),
          kShapes);
  size_t index = 0;
  for (const Tensor* input : {&query, &key, &value})
    out.declare_like(index++, *input, at::MemoryFormat::Preserve);
  if (Values results = hooks::attention_backward(heads, grad, output, log_total); !results.empty())
    return results;
  const Ints row{kColumns};
  const Value scores = scores_of(heads);
  const Value p = exp(scores - unreduce(log_total, scores, row));
  const Value grad_p = dot(grad, heads.v, kBatchRank, kColumns, kColumns);
  const Value expected = unreduce(sum(grad * to_math(output), row), scores, row);
  const Value grad_scores = p * (grad_p - expected) * heads.scale;
  return {dot(grad_scores, heads.k, kBatchRank, kColumns, kRows),
          dot(grad_scores, heads.q, kBatchRank, kRows, kRows),
          dot(p, grad, kBatchRank, kRows, kRows)};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  m.impl("scaled_dot_product_attention", TORCH_FN(attention));
  lower(m, "_scaled_dot_product_flash_attention_for_cpu", fused_attention);
  lower(m, "_scaled_dot_product_flash_attention_for_cpu_backward", fused_attention_backward);
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, m) {
  m.impl("scaled_dot_product_attention", TORCH_FN(attention));
}

}  // namespace lockstep::ops
