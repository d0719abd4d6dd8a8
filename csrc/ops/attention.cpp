// Scaled dot-product attention.
//
// Where eager would use its fused CPU op, so do we, since that op has a gradient formula and saves
// only a vector for each row. Dropout, shared heads and the rest take the op that eager has for
// them on a GPU.

#include "ops/attention.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/autograd.h>

#include <cmath>

#include "ops/call_checks.h"
#include "ops/hooks.h"
#include "tensor/generator.h"

namespace lockstep::ops {
namespace {

using runtime::avoids_loops;

// Operands are [batch, head, position, feature].
constexpr int64_t kHeads = 1;
constexpr int64_t kRows = 2;
constexpr int64_t kColumns = 3;

struct Operands {
  // Whether the portable code takes them.
  bool fit() const {
    const auto matches = [&](const Tensor& x) {
      return x.is_xla() && x.dim() == 4 && x.numel() > 0 && x.dtype() == query.dtype() &&
             x.size(0) == query.size(0);
    };
    if (query.dim() != 4 || !query.is_floating_point() || !matches(query) || !matches(key) ||
        !matches(value) || query.size(kHeads) % key.size(kHeads) != 0 ||
        query.size(kColumns) != key.size(kColumns) ||
        key.sizes().slice(0, kColumns) != value.sizes().slice(0, kColumns)) {
      return false;
    }
    return !mask.defined() || (mask.is_xla() && at::is_expandable_to(mask.sizes(), scores()) &&
                               (mask.dtype() == query.dtype() || mask.dtype() == at::kBool ||
                                mask.dtype() == at::kFloat));
  }

  // Whether eager's fused op for the CPU does.
  bool are_fusable() const {
    return fit() && !share_heads() && value.size(kColumns) == query.size(kColumns) &&
           (!mask.defined() || ((mask.dim() == 2 || mask.dim() == 4) &&
                                (mask.dtype() == query.dtype() || mask.dtype() == at::kBool)));
  }

  bool share_heads() const { return query.size(kHeads) != key.size(kHeads); }

  Ints scores() const {
    return {query.size(0), query.size(kHeads), query.size(kRows), key.size(kRows)};
  }

  optional<Tensor> additive_mask() const {
    if (!mask.defined()) return std::nullopt;
    if (mask.scalar_type() != at::kBool) return mask;
    return at::zeros_like(mask, query.scalar_type()).masked_fill_(mask.logical_not(), -INFINITY);
  }

  Heads heads(bool causal, optional<double> scale) const {
    require(fit() && (!mask.defined() || mask.is_floating_point()), kShapesOrDTypes);
    return {.q = tensor::read(query),
            .k = tensor::read(key),
            .v = tensor::read(value),
            .mask = mask.defined() ? reshape(tensor::read(mask),
                                             graph::joined(Ints(4 - mask.dim(), 1), mask.sizes()))
                                   : Value(),
            .scale = scale.value_or(1 / std::sqrt(static_cast<double>(query.size(kColumns)))),
            .is_causal = causal,
            .heads_are_inner = query.stride(kHeads) < query.stride(kRows),
            .key_heads_are_inner = key.stride(kHeads) < key.stride(kRows)};
  }

  Tensor query, key, value, mask;
};

// Undefined if the call is left to PyTorch's decomposition.
Tensor general_attention(Operands given, double dropout, bool causal, optional<double> scale,
                         bool grouped_heads) {
  const int64_t rank = given.query.dim();
  for (Tensor* each : {&given.query, &given.key, &given.value}) {
    if (!is_plain(*each) || each->dim() != rank) return {};
  }
  if ((given.mask.defined() && (causal || !is_plain(given.mask) || given.mask.dim() > rank)) ||
      dropout < 0 || dropout > 1 || !at::globalContext().userEnabledMemEfficientSDP()) {
    return {};
  }
  if (rank == 3) {
    for (Tensor* each : {&given.query, &given.key, &given.value}) *each = each->unsqueeze(0);
  }
  if (!given.fit() || (given.share_heads() && !grouped_heads && given.key.size(kHeads) != 1))
    return {};
  const Tensor output = std::get<0>(at::_scaled_dot_product_efficient_attention(
      given.query, given.key, given.value, given.additive_mask(), true, dropout, causal, scale));
  return rank == 3 ? output.squeeze(0) : output;
}

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value,
                 const optional<Tensor>& given_mask, double dropout, bool causal,
                 optional<double> scale, bool grouped_heads) {
  const Tensor mask = given_mask.value_or(Tensor());
  const Operands given{query, key, value, mask};
  const auto is_packed = [](const Tensor& x) {
    return !x.unsafeGetTensorImpl()->has_symbolic_sizes_strides() && x.dim() > 0 &&
           x.stride(-1) == 1;
  };
  const bool is_subclass = query.key_set().has(c10::DispatchKey::Python);
  if (!is_packed(query) || !is_packed(key) || !is_packed(value) || dropout != 0 ||
      (mask.defined() && (causal || mask.requires_grad() || is_subclass)) ||
      !at::globalContext().userEnabledFlashSDP() || !given.are_fusable() ||
      (is_subclass && causal && query.size(kRows) != key.size(kRows))) {
    Tensor output = general_attention(given, dropout, causal, scale, grouped_heads);
    if (output.defined()) return output;
    return at::native::scaled_dot_product_attention(query, key, value, given_mask, dropout, causal,
                                                    scale, grouped_heads);
  }
  // DTensor and context_parallel can shard the GPU's op alone, which is a rule here.
  if (is_subclass) {
    return std::get<0>(
        at::_scaled_dot_product_flash_attention(query, key, value, 0, causal, false, scale));
  }
  return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, causal,
                                                                     given.additive_mask(), scale));
}

Values forward(const Heads& heads) {
  if (Values results = hooks::attention(heads); !results.empty()) return results;
  return attend(heads, avoids_loops());
}

Values backward(Outputs& out, const Operands& given, const Heads& heads,
                const AttentionGradient& gradient) {
  const graph::IntSpan rows = given.query.sizes().slice(0, kColumns);
  const graph::Shape output(heads.q.dtype(), graph::joined(rows, Ints{heads.v.dim(kColumns)}));
  require(gradient.grad.shape() == output && gradient.output.shape() == output &&
              gradient.log_total.shape() == graph::Shape(math_type(output.dtype()), rows),
          kShapes);
  size_t index = 0;
  for (const Tensor* input : {&given.query, &given.key, &given.value})
    out.declare_like(index++, *input, at::MemoryFormat::Preserve);
  if (gradient.is_for_mask) out.declare_like(index, given.mask, at::MemoryFormat::Contiguous);
  if (Values results = hooks::attention_backward(heads, gradient); !results.empty()) return results;
  return attend_backward(heads, gradient, avoids_loops());
}

Values fused(Outputs& out, const Tensor& query, const Tensor& key, const Tensor& value,
             double dropout, bool causal, const Tensor& mask, optional<double> scale) {
  require(dropout == 0, "attention with dropout");
  const Operands given{query, key, value, mask};
  require(given.are_fusable(), kShapesOrDTypes);
  const Heads heads = given.heads(causal, scale);
  out.declare_like(0, query, at::MemoryFormat::Preserve);
  return forward(heads);
}

Values fused_backward(Outputs& out, const Value& grad, const Tensor& query, const Tensor& key,
                      const Tensor& value, const Value& output, const Value& log_total,
                      double dropout, bool causal, const Tensor& mask, optional<double> scale) {
  require(dropout == 0, "attention with dropout");
  const Operands given{query, key, value, mask};
  require(given.are_fusable(), kShapesOrDTypes);
  return backward(out, given, given.heads(causal, scale), {grad, output, log_total});
}

// The third result stands for the draws of dropout, and the fourth for nothing.
Values general(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
               bool /*wants_log_total*/, double dropout, bool causal, optional<double> scale) {
  const Operands given{query, key, value, mask};
  Heads heads = given.heads(causal, scale);
  heads.dropout = dropout;
  heads.draws = dropout == 0 ? constant(DType::kU64, 0)
                             : tensor::reserve_random_bits(graph::product(given.scores()), {});
  const Values results = forward(heads);
  return {convert(results[0], heads.q.dtype()), results[1], convert(heads.draws, DType::kI64),
          constant(DType::kI64, 0)};
}

Heads with_dropout(Heads heads, double dropout, const Tensor& draws) {
  heads.dropout = dropout;
  heads.draws = convert(tensor::read(draws), DType::kU64);
  return heads;
}

Values general_backward(Outputs& out, const Value& grad, const Tensor& query, const Tensor& key,
                        const Tensor& value, const Tensor& mask, const Value& output,
                        const Value& log_total, const Tensor& draws, const Tensor& /*unused*/,
                        double dropout, std::array<bool, 4> wanted, bool causal,
                        optional<double> scale) {
  const Operands given{query, key, value, mask};
  Values results = backward(out, given, with_dropout(given.heads(causal, scale), dropout, draws),
                            {grad, output, log_total, wanted[3] && mask.defined(), true});
  results.resize(wanted.size());
  return results;
}

// For a gradient of the gradient it takes differentiable ops, and holds all the scores.
std::tuple<Tensor, Tensor, Tensor, Tensor> differentiable_backward(
    const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
    const Tensor& mask, const Tensor& output, const Tensor& log_total, const Tensor& draws,
    const Tensor& unused, double dropout, std::array<bool, 4> wanted, bool causal,
    optional<double> scale) {
  if (!at::GradMode::is_enabled()) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return at::_scaled_dot_product_efficient_attention_backward(grad, query, key, value, mask,
                                                                output, log_total, draws, unused,
                                                                dropout, wanted, causal, scale);
  }
  // Aliases, so that a tensor which is given twice gets each share of its gradient once.
  const Operands given{query.alias(), key.alias(), value.alias(),
                       mask.defined() ? mask.alias() : mask};
  const Tensor weights = std::get<1>(at::_scaled_dot_product_attention_math(
      given.query, given.key, given.value, given.additive_mask(), 0, causal, {}, scale, true));
  const runtime::DeviceScope scope(query.get_device());
  const Value factors = dropout_factors(with_dropout(given.heads(causal, scale), dropout, draws));
  const Tensor again =
      weights.mul(tensor::holding(factors).to(weights.dtype()))
          .matmul(given.value.repeat_interleave(query.size(kHeads) / key.size(kHeads), kHeads));
  std::array results{given.query, given.key, given.value, given.mask};
  for (size_t i = 0; i < results.size(); ++i) {
    results.at(i) = wanted.at(i)
                        ? torch::autograd::grad({again}, {results.at(i)}, {grad}, true, true)[0]
                        : Tensor();
  }
  return std::tuple_cat(results);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  m.impl("scaled_dot_product_attention", TORCH_FN(attention));
  lower(m, "_scaled_dot_product_flash_attention_for_cpu", fused);
  lower(m, "_scaled_dot_product_flash_attention_for_cpu_backward", fused_backward);
  lower(m, "_scaled_dot_product_efficient_attention", general);
  lower(m, "_scaled_dot_product_efficient_attention_backward", general_backward);
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, m) {
  m.impl("scaled_dot_product_attention", TORCH_FN(attention));
  m.impl("_scaled_dot_product_efficient_attention_backward", TORCH_FN(differentiable_backward));
}

}  // namespace lockstep::ops
