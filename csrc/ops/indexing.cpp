// Ops that read or write at positions held in tensors.

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/gather_meta.h>
#include <ATen/ops/index_add_meta.h>
#include <ATen/ops/index_copy_meta.h>
#include <ATen/ops/index_meta.h>
#include <ATen/ops/index_reduce_meta.h>
#include <ATen/ops/scatter_add_meta.h>
#include <ATen/ops/scatter_meta.h>
#include <ATen/ops/scatter_reduce_meta.h>

#include "ops/flooring.h"
#include "ops/lowering.h"
#include "runtime/process.h"

namespace lockstep::ops {
namespace {

using IndexList = c10::List<optional<Tensor>>;

bool is_index(DType dtype) { return dtype == DType::kI64 || dtype == DType::kI32; }

Value checked(const Value& index, int64_t size, const char* op) {
  require(is_index(index.dtype()) && (size > 0 || index.size() == 0), kShapesOrDTypes);
  return check_index(convert(index, DType::kI64), 0, size - 1, op);
}

// Also takes indices that count from the end.
Value wrapped(const Value& index, int64_t size, const char* op) {
  require(is_index(index.dtype()) && (size > 0 || index.size() == 0), kShapesOrDTypes);
  const Value position = check_index(convert(index, DType::kI64), -size, size - 1, op);
  return select(position < 0, position + integer_constant(DType::kI64, size), position);
}

Value at_least_vector(const Value& x) { return x.rank() == 0 ? flatten(x) : x; }

// Moves the `count` leading dims so that they start at `position`.
Ints moving_leading_dims(int64_t rank, int64_t count, int64_t position) {
  Ints order = graph::range(0, rank);
  std::rotate(order.begin(), order.begin() + count, order.begin() + count + position);
  return order;
}

void check_apart(const Outputs& out, std::initializer_list<const Tensor*> inputs) {
  if (!out[0].defined()) return;
  at::assert_no_internal_overlap(out[0]);
  for (const Tensor* input : inputs) at::assert_no_overlap(out[0], *input);
}

Value index_select(Outputs& out, const Tensor& self, int64_t dim, const Tensor& index) {
  check_apart(out, {&self, &index});
  require(index.dim() <= 1 && (self.dim() > 0 || index.numel() == 1), kShapes);
  const Value x = at_least_vector(tensor::read(self));
  dim = c10::maybe_wrap_dim(dim, x.rank());
  const Value rows =
      gather(x, {checked(flatten(tensor::read(index)), x.dim(dim), "index_select")}, Ints{dim});
  return self.dim() == 0 ? reshape(rows, {})
                         : transpose(rows, moving_leading_dims(x.rank(), 1, dim));
}

graph::Combiner combiner_called(std::string_view name) {
  using enum graph::Combiner;
  if (name == "sum" || name == "add" || name == "mean") return kSum;
  if (name == "prod" || name == "multiply") return kProduct;
  if (name == "amax" || name == "max") return kMax;
  TORCH_CHECK_VALUE(name == "amin" || name == "min", "there is no reduction called '", name, "'");
  return kMin;
}

// Where `updates` go in `x`, as graph::scatter takes it.
struct Scatter {
  Value overwrite() const { return scatter(x, positions, dims, updates); }
  // The updates may have been widened.
  Value add() const {
    constexpr int64_t kFewestParts = 8;
    const bool widens_too_much = math_type(x.dtype()) != x.dtype() && updates.size() > 0 &&
                                 kFewestParts * updates.size() <= x.size() &&
                                 !runtime::platform().settings().partitions;
    return widens_too_much ? add_to_copies() : scatter_add(x, positions, dims, updates);
  }

  // Widens only what is updated. All updates of one place are added to the first one's copy of it.
  Value add_to_copies() const {
    const int64_t count = positions.front().size();
    const Value numbers = reshape(graph::iota({DType::kI64, {count}}, 0), positions.front().dims());
    const Value none = broadcast(highest(DType::kI64), graph::pick(x.dims(), dims));
    const Ints all = graph::range(0, none.rank());
    const Value first = gather(scatter_reduce(graph::Combiner::kMin, none, positions, all, numbers),
                               positions, all);
    const Ints by_number =
        graph::joined(Ints{count}, graph::IntSpan(updates.dims()).subspan(first.rank()));
    const Value copies = reshape(gather(x, positions, dims), by_number);
    const Value totals = scatter_add(copies, {first}, Ints{0}, updates);
    return scatter(x, positions, dims, gather(totals, {first}, Ints{0}));
  }

  // For each place in the indexed dims.
  Value count_updates() const {
    const Value none = graph::zeros({DType::kI64, graph::pick(x.dims(), dims)});
    return scatter_add(none, positions, graph::range(0, none.rank()),
                       broadcast(integer_constant(DType::kI64, 1), positions.front().dims()));
  }

  Value reduce(std::string_view name, bool include_self) const {
    require(!is_complex(x.dtype()) && (name != "mean" || x.dtype() != DType::kBool), kDType);
    const graph::Combiner combiner = combiner_called(name);
    const Value wide = to_math(x);
    const Value neutral = broadcast(neutral_element(combiner, wide.dtype()), updates.dims());
    const Value start = include_self ? wide : scatter(wide, positions, dims, neutral);
    Value result = scatter_reduce(combiner, start, positions, dims, to_math(updates));
    if (name != "mean") return result;
    const Value counts = broadcast_in_dims(count_updates(), x.dims(), dims);
    // In a short integer the count wraps round, as eager's does.
    const Value count = convert(include_self ? counts + 1 : counts, result.dtype());
    const Value divisor = select(count == 0, 1, count);
    return is_float(result.dtype()) ? result / divisor : floored_quotient(result, divisor);
  }

  Value x;
  Values positions;
  Ints dims;
  Value updates;
};

// For the ops whose index chooses whole slices along `dim`.
Scatter slices(const Value& self, int64_t dim, const Value& index, const Value& source,
               const char* op) {
  const Value x = at_least_vector(self);
  dim = c10::maybe_wrap_dim(dim, x.rank());
  Ints sizes = x.dims();
  sizes[dim] = index.size();
  require(source.size() == graph::product(sizes), kShapes);
  const Ints order = graph::inverse_permutation(moving_leading_dims(x.rank(), 1, dim));
  return {x,
          {checked(flatten(index), x.dim(dim), op)},
          {dim},
          transpose(reshape(source, sizes), order)};
}

Value index_add(const Value& self, int64_t dim, const Value& index, const Value& source,
                const Scalar& alpha) {
  Value terms = to_math(source);
  // As in `add`, only the default is left out: a float may be 1 for just this step.
  if (!alpha.isIntegral(false) || !alpha.equal(1))
    terms = terms * tensor::checked_scalar(alpha, terms.dtype());
  return slices(self, dim, index, terms, "index_add").add();
}

Value index_copy(const Value& self, int64_t dim, const Value& index, const Value& source) {
  return slices(self, dim, index, source, "index_copy").overwrite();
}

Value index_reduce(const Value& self, int64_t dim, const Value& index, const Value& source,
                   std::string_view name, bool include_self) {
  return slices(self, dim, index, source, "index_reduce").reduce(name, include_self);
}

Value index_fill(const Value& self, int64_t dim, const Value& index, const Value& fill) {
  require(index.dtype() == DType::kI64 && index.rank() <= 1 && fill.rank() == 0 &&
              (is_complex(self.dtype()) || !is_complex(fill.dtype())),
          kShapesOrDTypes);
  Ints sizes = at_least_vector(self).dims();
  const int64_t size = std::exchange(sizes[c10::maybe_wrap_dim(dim, self.rank())], index.size());
  return reshape(slices(self, dim, wrapped(index, size, "index_fill"),
                        broadcast(convert(fill, self.dtype()), sizes), "index_fill")
                     .overwrite(),
                 self.dims());
}

Value take(Outputs& out, const Tensor& self, const Tensor& index) {
  check_apart(out, {&self, &index});
  require(index.scalar_type() == at::kLong, kDType);
  return gather(flatten(tensor::read(self)), {wrapped(tensor::read(index), self.numel(), "take")},
                Ints{0});
}

Value put(Outputs& out, const Value& self, const Tensor& index, const Tensor& source,
          bool accumulate) {
  check_apart(out, {&index, &source});
  require(index.scalar_type() == at::kLong && source.dtype() == out[0].dtype(), kDType);
  const Scatter target = slices(flatten(self), 0, wrapped(tensor::read(index), self.size(), "put"),
                                tensor::read(source), "put");
  return reshape(accumulate ? target.add() : target.overwrite(), self.dims());
}

Value embedding_backward(const Value& grad, const Value& index, int64_t row_count,
                         int64_t padding_row, bool scale_by_frequency) {
  require(is_float(grad.dtype()) && !scale_by_frequency && grad.rank() > 0 &&
              grad.size() == index.size() * grad.dims().back(),
          "the shapes, the dtype or scale_grad_by_freq");
  const Value rows = checked(flatten(index), row_count, "embedding");
  Value updates = reshape(to_math(grad), Ints{index.size(), grad.dims().back()});
  if (padding_row >= 0) {
    const Value is_padding = rows == integer_constant(DType::kI64, padding_row);
    updates = select(unreduce(is_padding, updates, Ints{1}), 0, updates);
  }
  const Value table = graph::zeros({updates.dtype(), {row_count, updates.dim(1)}});
  return convert(scatter_add(table, {rows}, Ints{0}, updates), grad.dtype());
}

// In gather and scatter, each element keeps its coordinates in all dims but one. There are none
// for the last dims that the index is only expanded over, so that whole rows move.
Values coordinates(const Value& x, int64_t dim, const Tensor& given, const char* op) {
  dim = c10::maybe_wrap_dim(dim, x.rank());
  require(std::max<int64_t>(given.dim(), 1) == x.rank(), kShapes);
  Tensor distinct = given;
  for (int64_t last = x.rank() - 1; last > dim; --last) {
    if (given.size(last) != x.dim(last) || (given.size(last) > 1 && given.stride(last) != 0)) break;
    distinct = distinct.select(last, 0);
  }
  const Value index = at_least_vector(tensor::read(distinct));
  Values all;
  for (int64_t i = 0; i < index.rank(); ++i) {
    all.push_back(i == dim ? checked(index, x.dim(i), op)
                           : iota(index.shape().with(DType::kI64), i));
  }
  return all;
}

Value gather_elements(Outputs& out, const Value& self, int64_t dim, const Tensor& index) {
  if (index.numel() == 0) return zeros(tensor::shape_of(out[0]));
  const Value x = at_least_vector(self);
  const Values positions = coordinates(x, dim, index, "gather");
  return gather(x, positions, graph::range(0, std::ssize(positions)));
}

Scatter elements(const Value& self, int64_t dim, const Tensor& index, const Value& source) {
  const Value x = at_least_vector(self);
  if (index.numel() == 0) {
    const Value none = graph::zeros({DType::kI64, {0}});
    return {x, Values(x.rank(), none), graph::range(0, x.rank()), convert(none, x.dtype())};
  }
  const Values positions = coordinates(x, dim, index, "scatter");
  return {x, positions, graph::range(0, std::ssize(positions)),
          slice(at_least_vector(source), Ints(x.rank()),
                index.dim() == 0 ? Ints{1} : index.sizes().vec())};
}

Value repeated(const Scalar& number, const Value& self, const Tensor& index) {
  return broadcast(tensor::checked_scalar(number, self.dtype()), index.sizes());
}

bool is_given(const optional<Tensor>& index) { return index && index->defined(); }

// A mask selects a number of elements that depends on its contents, so it needs the CPU.
void require_integer_indices(const IndexList& indices) {
  for (const optional<Tensor> index : indices) {
    require(!is_given(index) || is_index(tensor::dtype_of(*index)), "a mask as an index");
  }
}

// NumPy's advanced indexing, with integer indices.
struct Selection {
  Selection(const Value& self, const IndexList& given, const char* op) {
    require_integer_indices(given);
    require(std::ssize(given) <= self.rank(), kShapes);
    Ints sizes;
    for (int64_t dim = 0; dim < std::ssize(given); ++dim) {
      const optional<Tensor> index = given[dim];
      if (!is_given(index)) continue;
      const Value position =
          wrapped(tensor::read(index->to(tensor::current_device())), self.dim(dim), op);
      require(at::are_expandable(sizes, position.dims()), kShapes);
      sizes = at::infer_size(sizes, position.dims());
      indices.push_back(position);
      dims.push_back(dim);
    }
    require(!dims.empty(), kShapes);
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
  require(given.dtype() == self.dtype() && at::has_internal_overlap(target) != at::MemOverlap::Yes,
          "mixed dtypes, or a target that overlaps itself");
  const optional<Tensor> first = indices.size() == 1 ? indices.get(0) : std::nullopt;
  if (is_given(first) && first->scalar_type() == at::kBool && given.size() == 1) {
    require(first->dim() <= target.dim() && target.sizes().slice(0, first->dim()) == first->sizes(),
            kShapes);
    const Value mask = tensor::read(first->to(tensor::current_device()));
    return select(broadcast_in_dims(mask, self.dims(), graph::range(0, mask.rank())),
                  accumulate ? self + reshape(given, {}) : reshape(given, {}), self);
  }
  const Selection selection(self, indices, "index_put");
  const Ints sizes = graph::pick(selection.gathered_dims, selection.order);
  require(at::is_expandable_to(given.dims(), sizes), kShapes);
  const Value updates =
      transpose(broadcast(given, sizes), graph::inverse_permutation(selection.order));
  const Scatter where{self, selection.indices, selection.dims, updates};
  return accumulate ? where.add() : where.overwrite();
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  using namespace at::meta;
  using V = const Value&;
  using T = const Tensor&;
  using Name = std::string_view;

  lower(m, "index_select", index_select);
  lower<structured_index_add>(m, "index_add", index_add);
  lower(m, "embedding_dense_backward", embedding_backward);
  lower<structured_gather>(m, "gather", gather_elements);
  lower<structured_scatter_src>(m, "scatter.src", [](V x, int64_t dim, T index, V source) {
    return elements(x, dim, index, source).overwrite();
  });
  lower<structured_scatter_value>(
      m, "scatter.value", [](V x, int64_t dim, T index, const Scalar& number) {
        return elements(x, dim, index, repeated(number, x, index)).overwrite();
      });
  lower<structured_scatter_add>(m, "scatter_add", [](V x, int64_t dim, T index, V source) {
    return elements(x, dim, index, source).add();
  });
  lower<structured_scatter_reduce>(m, "scatter.reduce",
                                   [](V x, int64_t dim, T index, V source, Name name) {
                                     return elements(x, dim, index, source).reduce(name, true);
                                   });
  lower<structured_scatter_value_reduce>(
      m, "scatter.value_reduce", [](V x, int64_t dim, T index, const Scalar& number, Name name) {
        return elements(x, dim, index, repeated(number, x, index)).reduce(name, true);
      });
  lower<structured_scatter_reduce_two>(
      m, "scatter_reduce.two",
      [](V x, int64_t dim, T index, V source, Name name, bool include_self) {
        return elements(x, dim, index, source).reduce(name, include_self);
      });
  lower<structured_index_copy>(m, "index_copy", index_copy);
  lower<structured_index_reduce>(m, "index_reduce", index_reduce);
  lower(m, "index_fill_.int_Tensor", index_fill);
  lower(m, "index_fill_.int_Scalar", [](V x, int64_t dim, V index, const Scalar& number) {
    return index_fill(x, dim, index, tensor::checked_scalar(number, x.dtype()));
  });
  lower(m, "take", take);
  lower(m, "put_", put);
  lower<IndexMeta>(m, "index.Tensor", index);
  lower(m, "_index_put_impl_", index_put);
}

}  // namespace lockstep::ops
