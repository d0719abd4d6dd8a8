// Ops that read or write at positions held in tensors.

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/gather_meta.h>
#include <ATen/ops/index_add_meta.h>
#include <ATen/ops/index_meta.h>
#include <ATen/ops/scatter_add_meta.h>
#include <ATen/ops/scatter_meta.h>

#include "ops/lowering.h"

namespace lockstep::ops {
namespace {

using IndexList = c10::List<optional<Tensor>>;

bool is_index(DType dtype) { return dtype == DType::kI64 || dtype == DType::kI32; }

Value checked(const Value& index, int64_t size, const char* op) {
  require(is_index(index.dtype()) && (size > 0 || index.size() == 0));
  return check_index(convert(index, DType::kI64), 0, size - 1, op);
}

Value at_least_vector(const Value& x) { return x.rank() == 0 ? flatten(x) : x; }

// Moves the `count` leading dims so that they start at `position`.
Ints moving_leading_dims(int64_t rank, int64_t count, int64_t position) {
  Ints order = graph::range(0, rank);
  std::rotate(order.begin(), order.begin() + count, order.begin() + count + position);
  return order;
}

Value index_select(const Value& self, int64_t dim, const Value& index) {
  require(index.rank() <= 1 && self.rank() > 0 && self.size() > 0);
  dim = c10::maybe_wrap_dim(dim, self.rank());
  const Value rows =
      gather(self, {checked(flatten(index), self.dim(dim), "index_select")}, Ints{dim});
  return transpose(rows, moving_leading_dims(self.rank(), 1, dim));
}

Value index_add(const Value& self, int64_t dim, const Value& index, const Value& source,
                const Scalar& alpha) {
  require(self.rank() > 0 && source.rank() == self.rank() && !is_complex(self.dtype()));
  dim = c10::maybe_wrap_dim(dim, self.rank());
  const Value rows =
      transpose(source * tensor::checked_scalar(alpha, source.dtype()),
                graph::inverse_permutation(moving_leading_dims(self.rank(), 1, dim)));
  return scatter_add(self, {checked(flatten(index), self.dim(dim), "index_add")}, Ints{dim}, rows);
}

Value embedding_backward(const Value& grad, const Value& index, int64_t row_count,
                         int64_t padding_row, bool scale_by_frequency) {
  require(is_float(grad.dtype()) && !scale_by_frequency && grad.rank() > 0 &&
          grad.size() == index.size() * grad.dims().back());
  const Value rows = checked(flatten(index), row_count, "embedding");
  Value updates = reshape(to_math(grad), Ints{index.size(), grad.dims().back()});
  if (padding_row >= 0) {
    const Value is_padding = rows == integer_constant(DType::kI64, padding_row);
    updates = select(unreduce(is_padding, updates, Ints{1}), 0, updates);
  }
  const Value table = graph::zeros({updates.dtype(), {row_count, updates.dim(1)}});
  return convert(scatter_add(table, {rows}, Ints{0}, updates), grad.dtype());
}

// In gather and scatter, each element keeps its coordinates in all dims but one.
Values coordinates(const Value& x, int64_t dim, const Value& index, const char* op) {
  dim = c10::maybe_wrap_dim(dim, x.rank());
  require(index.rank() == x.rank());
  Values all;
  for (int64_t i = 0; i < x.rank(); ++i) {
    all.push_back(i == dim ? checked(index, x.dim(i), op)
                           : iota(index.shape().with(DType::kI64), i));
  }
  return all;
}

Value gather_elements(Outputs& out, const Value& self, int64_t dim, const Value& index) {
  if (index.size() == 0) return zeros(tensor::shape_of(out[0]));
  const Value x = at_least_vector(self);
  return gather(x, coordinates(x, dim, at_least_vector(index), "gather"),
                graph::range(0, x.rank()));
}

template <auto combine>
Value scatter_elements(const Value& self, int64_t dim, const Value& given_index,
                       const Value& source) {
  if (given_index.size() == 0) return self;
  const Value x = at_least_vector(self);
  const Value index = at_least_vector(given_index);
  const Values positions = coordinates(x, dim, index, "scatter");
  return combine(x, positions, graph::range(0, x.rank()),
                 slice(at_least_vector(source), Ints(x.rank()), index.dims()));
}

Value scatter_number(const Value& self, int64_t dim, const Value& index, const Scalar& number) {
  return scatter_elements<graph::scatter>(
      self, dim, index, broadcast(tensor::checked_scalar(number, self.dtype()), index.dims()));
}

bool is_given(const optional<Tensor>& index) { return index && index->defined(); }

// A mask selects a number of elements that depends on its contents, so it needs the CPU.
void require_integer_indices(const IndexList& indices) {
  for (const optional<Tensor> index : indices) {
    require(!is_given(index) || is_index(tensor::dtype_of(*index)));
  }
}

// NumPy's advanced indexing, with integer indices.
struct Selection {
  Selection(const Value& self, const IndexList& given, const char* op) {
    require_integer_indices(given);
    require(std::ssize(given) <= self.rank() && self.size() > 0);
    Ints sizes;
    for (int64_t dim = 0; dim < std::ssize(given); ++dim) {
      const optional<Tensor> index = given[dim];
      if (!is_given(index)) continue;
      const Value size = integer_constant(DType::kI64, self.dim(dim));
      const Value position =
          check_index(convert(tensor::read(index->to(tensor::kDevice)), DType::kI64),
                      -self.dim(dim), self.dim(dim) - 1, op);
      require(at::are_expandable(sizes, position.dims()));
      sizes = at::infer_size(sizes, position.dims());
      indices.push_back(select(position < 0, position + size, position));
      dims.push_back(dim);
    }
    require(!dims.empty());
    for (Value& index : indices) index = broadcast(index, sizes);
    gathered_dims =
        graph::joined(sizes, graph::pick(self.dims(), graph::other_dims(self.rank(), dims)));
    // The indices' dims take the place of the indexed ones if those are adjacent, or else go first.
    const bool adjacent = dims.back() - dims.front() + 1 == std::ssize(dims);
    order = moving_leading_dims(std::ssize(gathered_dims), std::ssize(sizes),
                                adjacent ? dims.front() : 0);
  }

  Values indices;
  Ints dims;
  Ints gathered_dims;
  Ints order;  // From gather's dims to the result's.
};

struct IndexMeta : at::meta::structured_index_Tensor {
  void meta(const Tensor& self, const IndexList& indices) {
    require_integer_indices(indices);
    structured_index_Tensor::meta(self, indices);
  }
};

Value index(const Value& self, const IndexList& indices) {
  const Selection selection(self, indices, "index");
  return transpose(gather(self, selection.indices, selection.dims), selection.order);
}

Value index_put(const Tensor& target, const IndexList& indices, const Value& given,
                bool accumulate) {
  const Value self = tensor::read(target);
  require(given.dtype() == self.dtype() && at::has_internal_overlap(target) != at::MemOverlap::Yes);
  const optional<Tensor> first = indices.size() == 1 ? indices.get(0) : std::nullopt;
  if (is_given(first) && first->scalar_type() == at::kBool && given.size() == 1 && !accumulate) {
    require(first->dim() <= target.dim() &&
            target.sizes().slice(0, first->dim()) == first->sizes());
    const Value mask = tensor::read(first->to(tensor::kDevice));
    return select(broadcast_in_dims(mask, self.dims(), graph::range(0, mask.rank())),
                  reshape(given, {}), self);
  }
  const Selection selection(self, indices, "index_put");
  const Ints sizes = graph::pick(selection.gathered_dims, selection.order);
  require(at::is_expandable_to(given.dims(), sizes));
  const Value updates =
      transpose(broadcast(given, sizes), graph::inverse_permutation(selection.order));
  return (accumulate ? graph::scatter_add : graph::scatter)(self, selection.indices, selection.dims,
                                                            updates);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  using namespace at::meta;
  lower(m, "index_select", index_select);
  lower<structured_index_add>(m, "index_add", index_add);
  lower(m, "embedding_dense_backward", embedding_backward);
  lower<structured_gather>(m, "gather", gather_elements);
  lower<structured_scatter_src>(m, "scatter.src", scatter_elements<graph::scatter>);
  lower<structured_scatter_value>(m, "scatter.value", scatter_number);
  lower<structured_scatter_add>(m, "scatter_add", scatter_elements<graph::scatter_add>);
  lower<IndexMeta>(m, "index.Tensor", index);
  lower(m, "_index_put_impl_", index_put);
}

}  // namespace lockstep::ops
