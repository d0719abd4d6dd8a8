#include "ops/sparse_rows.h"

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>

#include "graph/sparse_rows.h"
#include "ops/call_checks.h"
#include "ops/lowering.h"
#include "runtime/process.h"

namespace lockstep::ops {
namespace {

using graph::SparseRows;

// The sum with zero leaves no -0.0 in a row that was looked up. It is made of ATen's ops, so that
// it has a gradient and can be traced.
Tensor embedding_backward(const Tensor& grad, const Tensor& given, int64_t row_count,
                          int64_t padding_row, bool scale_by_frequency) {
  TORCH_CHECK(!scale_by_frequency,
              "embedding: scale_grad_by_freq=True does not go with sparse=True");
  const Tensor indices = given.flatten();
  const c10::SymInt width = grad.sym_size(-1);
  Tensor rows = grad.reshape_symint({indices.sym_numel(), width});
  rows = rows.to(at::toOpMathType(grad.scalar_type())) + 0.0;
  if (padding_row >= 0) rows = rows.masked_fill((indices == padding_row).unsqueeze(1), -0.0);
  const Tensor table = rows.new_full_symint({row_count, width}, -0.0);
  // A partitioned gradient is an ordinary table, which keeps its tiling from step to step.
  if (is_plain(table) && !runtime::platform().settings().partitions)
    tensor::write(table, SparseRows{tensor::shape_of(table)}.whole());
  return table.index_add(0, indices, rows).to(grad.scalar_type());
}

// Rows that pile up from cut to cut make a new program each time, which must not cost a compile.
bool may_grow(const SparseRows& total) {
  return !total.rows || total.rows.is_pending() || runtime::platform().evaluates();
}

}  // namespace

Value with_sparse_rows(const Value& a, const Value& b, bool subtracts) {
  if (!SparseRows::suits(b.shape()) || a.shape() != b.shape()) return {};
  return runtime::device().inspect([&]() -> Value {
    std::optional<SparseRows> term = SparseRows::of(b);
    if (!term) return {};
    if (subtracts && term->rows) term->rows = -term->rows;
    const std::optional<SparseRows> total = SparseRows::of(a);
    return total && may_grow(*total) ? total->followed_by(*term).whole() : term->added_to(a);
  });
}

TORCH_LIBRARY_IMPL(aten, XLA, m) { m.impl("embedding_sparse_backward", embedding_backward); }
TORCH_LIBRARY_IMPL(aten, AutogradXLA, m) {
  m.impl("embedding_sparse_backward", embedding_backward);
}

}  // namespace lockstep::ops
