// Ops that join, order or mask elements without changing them.

#include <ATen/core/IListRef.h>
#include <ATen/ops/cat_meta.h>
#include <ATen/ops/sort_meta.h>
#include <ATen/ops/topk_meta.h>
#include <ATen/ops/tril_meta.h>
#include <ATen/ops/triu_meta.h>

#include "ops/hooks.h"

namespace lockstep::ops {
namespace {

Value cat(Outputs& out, const std::vector<Tensor>& tensors, int64_t dim) {
  Values parts;
  for (const Tensor& part : tensors) {
    if (part.numel() > 0) parts.push_back(convert(tensor::read(part), out.dtype()));
  }
  if (parts.empty()) return {};
  return concatenate(parts, c10::maybe_wrap_dim(dim, parts.front().rank()));
}

Value flip(Outputs& out, const Tensor& self, at::IntArrayRef dims) {
  const Ints flipped = dims.empty() ? Ints() : wrap_dims(dims, self.dim());
  out.declare_like(0, self, at::MemoryFormat::Preserve);
  return reverse(tensor::read(self), flipped);
}

// The first `count` along `dim` after a sort, and their places. It is stable if they are all.
Values first_in_order(const Value& self, int64_t count, int64_t dim, bool descending) {
  require(!is_complex(self.dtype()), kDType);
  const Value x = self.rank() == 0 ? flatten(self) : self;
  dim = c10::maybe_wrap_dim(dim, x.rank());
  Ints order = graph::range(0, x.rank());
  std::swap(order[dim], order.back());
  if (const Values rows = hooks::top_k(transpose(x, order), count, descending); !rows.empty())
    return {transpose(rows[0], order), transpose(rows[1], order)};
  if (count < x.dim(dim)) {
    Ints dims = x.dims();
    dims[dim] = count;
    Values found = hooks::in_fewer_passes(
        {"aten::topk", "values"}, x, std::array<c10::IValue, 4>{count, dim, descending, true},
        std::array{graph::Shape(x.dtype(), dims), graph::Shape(DType::kI64, dims)});
    if (!found.empty()) return found;
  }
  const auto [values, positions] = graph::sort(x, dim, descending);
  return {narrow(values, dim, 0, count), narrow(positions, dim, 0, count)};
}

Values sort(const Value& self, optional<bool> /*stable*/, int64_t dim, bool descending) {
  const int64_t length = self.rank() == 0 ? 1 : self.dim(c10::maybe_wrap_dim(dim, self.rank()));
  return first_in_order(self, length, dim, descending);
}

Values topk(const Value& self, int64_t count, int64_t dim, bool largest) {
  require(self.dtype() != DType::kBool && (self.rank() > 0 || count == 1), kShapesOrDTypes);
  return first_in_order(self, count, dim, largest);
}

template <bool lower_part>
Value triangle(const Value& x, int64_t diagonal) {
  const int64_t rows = x.dim(x.rank() - 2);
  const int64_t columns = x.dims().back();
  // Comparing the places takes longer than choosing the elements, unless they are narrow.
  const DType type = rows + columns <= INT32_MAX ? DType::kI32 : DType::kI64;
  const auto numbered = [&](int64_t dim, int64_t first) {
    const Ints grid{rows, columns};
    const Value numbers = graph::iota({type, {grid[dim]}}, 0) + tensor::scalar(first, type);
    return broadcast_in_dims(numbers, grid, Ints{dim});
  };
  const Value limit = numbered(0, std::clamp(diagonal, -rows, columns));
  const Value column = numbered(1, 0);
  return select(broadcast(lower_part ? column <= limit : column >= limit, x.dims()), x, 0);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  using namespace at::meta;
  lower<structured_cat>(m, "cat", cat);
  lower(m, "flip", flip);
  lower<structured_sort_stable>(m, "sort.stable", sort);
  lower<structured_topk>(m, "topk", topk);
  lower<structured_tril>(m, "tril", triangle<true>);
  lower<structured_triu>(m, "triu", triangle<false>);
}

}  // namespace lockstep::ops
