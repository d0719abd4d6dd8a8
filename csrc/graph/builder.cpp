#include "graph/builder.h"

#include <algorithm>
#include <bit>

#include "graph/arithmetic.h"

namespace lockstep::graph {
namespace {

Shape gathered_shape(const Value& x, const Values& indices, IntSpan dims) {
  expect(!indices.empty() && indices.size() == dims.size(), "one index for each indexed dim");
  return {x.dtype(), joined(indices.front().dims(), pick(x.dims(), other_dims(x.rank(), dims)))};
}

Value scatter_with(std::optional<Combiner> combiner, const Value& x, const Values& indices,
                   IntSpan dims, const Value& updates) {
  expect(updates.shape() == gathered_shape(x, indices, dims), "updates match the indexed elements",
         {x.shape(), indices.front().shape(), updates.shape()});
  if (updates.size() == 0) return x;
  return Node::make(op::Scatter{combiner, dims}, x.shape(), {x, stack_last(indices), updates});
}

// Between real types that are not bool, or between a complex one and its parts.
Value bitcast_vector(const Value& vector, DType dtype) {
  const int64_t from = byte_size(vector.dtype());
  const int64_t to = byte_size(dtype);
  if (from == to) return Node::make(op::Bitcast(), vector.shape().with(dtype), {vector});
  if (from > to)
    return flatten(Node::make(op::Bitcast(), {dtype, {vector.size(), from / to}}, {vector}));
  const int64_t count = vector.size() * from / to;
  return Node::make(op::Bitcast(), {dtype, {count}}, {reshape(vector, Ints{count, to / from})});
}

}  // namespace

Value data(Shape shape, std::shared_ptr<Data> contents) {
  Value value = Node::make(op::Data(), shape, {});
  value.result().data = std::move(contents);
  return value;
}

Value parameter(Shape shape, const Tiling* tiling) {
  return Node::make(op::Parameter{tiling}, shape, {});
}

Value token() { return Node::make(op::Token(), Shape(), {}); }

Value scalar(DType dtype, uint64_t bits) {
  expect(!is_complex(dtype), "scalars are real");
  return Node::make(op::Scalar{bits}, {dtype, {}}, {});
}

Value index_scalar(int64_t number) { return scalar(DType::kI64, std::bit_cast<uint64_t>(number)); }

Value constant(DType dtype, double number) {
  const DType written = math_type(real_type(dtype));
  if (!is_float(written)) return integer_constant(dtype, static_cast<int64_t>(number));
  return convert(Node::make(op::Constant{std::bit_cast<int64_t>(number)}, {written, {}}, {}),
                 dtype);
}

Value integer_constant(DType dtype, int64_t number) {
  expect(is_integer(dtype) || dtype == DType::kBool, "an integer constant has an integer type");
  return Node::make(op::Constant{number}, {dtype, {}}, {});
}

Value zeros(Shape shape) { return broadcast(constant(shape.dtype(), 0), shape.dims()); }

bool is_zeros(const Value& x) {
  const Node& node = x.node();
  switch (node.op) {
    case Op::kScalar: return node.as<op::Scalar>().bits == 0;
    case Op::kConstant: return node.as<op::Constant>().word == 0;
    case Op::kBroadcast:
    case Op::kReshape:
    case Op::kTranspose: return is_zeros(node.operands.front());
    default: return false;
  }
}

Value iota(Shape shape, int64_t dim) { return Node::make(op::Iota{dim}, shape, {}); }

Value reshape(const Value& x, IntSpan dims) {
  if (std::ranges::equal(x.dims(), dims)) return x;
  const Shape shape(x.dtype(), dims);
  expect(shape.size() == x.size(), "reshape keeps the size", {x.shape(), shape});
  return Node::make(op::Reshape(), shape, {x});
}

Value flatten(const Value& x) { return reshape(x, Ints{x.size()}); }

Value transpose(const Value& x, IntSpan permutation) {
  expect(std::ssize(permutation) == x.rank(), "transpose names every dim", {x.shape()});
  if (std::ranges::is_sorted(permutation)) return x;
  return Node::make(op::Transpose{permutation}, {x.dtype(), pick(x.dims(), permutation)}, {x});
}

Value reverse(const Value& x, IntSpan dims) {
  return dims.empty() ? x : Node::make(op::Reverse{dims}, x.shape(), {x});
}

Value broadcast_in_dims(const Value& x, IntSpan dims, IntSpan placement) {
  const Shape shape(x.dtype(), dims);
  bool fits = std::ssize(placement) == x.rank() && x.rank() <= shape.rank();
  for (int64_t i = 0; fits && i < x.rank(); ++i) {
    fits = x.dim(i) == 1 || x.dim(i) == dims[placement[i]];
  }
  expect(fits, "broadcast repeats only dims of size 1", {x.shape(), shape});
  if (shape == x.shape()) return x;
  return Node::make(op::Broadcast{placement}, shape, {x});
}

Value broadcast(const Value& x, IntSpan dims) {
  if (std::ranges::equal(x.dims(), dims)) return x;
  return broadcast_in_dims(x, dims, range(std::ssize(dims) - x.rank(), std::ssize(dims)));
}

Value slice(const Value& x, IntSpan starts, IntSpan sizes) {
  const Shape shape(x.dtype(), sizes);
  if (shape == x.shape()) return x;
  for (int64_t i = 0; i < x.rank(); ++i) {
    expect(starts[i] >= 0 && starts[i] + sizes[i] <= x.dim(i), "a slice lies within its operand",
           {x.shape(), shape});
  }
  return Node::make(op::Slice{starts}, shape, {x});
}

Value narrow(const Value& x, int64_t dim, int64_t start, int64_t size) {
  Ints starts(x.rank());
  Ints sizes = x.dims();
  starts[dim] = start;
  sizes[dim] = size;
  return slice(x, starts, sizes);
}

Value dynamic_slice(const Value& x, const Values& starts, IntSpan sizes) {
  const Shape shape(x.dtype(), sizes);
  if (shape == x.shape()) return x;
  Values operands{x};
  operands.insert(operands.end(), starts.begin(), starts.end());
  return Node::make(op::DynamicSlice(), shape, std::move(operands));
}

Value dynamic_update_slice(const Value& x, const Value& update, const Values& starts) {
  if (update.shape() == x.shape()) return update;
  expect(update.dtype() == x.dtype() && update.rank() == x.rank(), "an update matches its target",
         {x.shape(), update.shape()});
  Values operands{x, update};
  operands.insert(operands.end(), starts.begin(), starts.end());
  return Node::make(op::DynamicUpdateSlice(), x.shape(), std::move(operands));
}

Value pad(const Value& x, const Value& fill, IntSpan low, IntSpan high) {
  Ints dims = x.dims();
  for (int64_t i = 0; i < x.rank(); ++i) dims[i] += low[i] + high[i];
  if (dims == x.dims() && std::ranges::count(low, 0) == x.rank()) return x;
  return Node::make(op::Pad{low}, {x.dtype(), dims}, {x, fill});
}

Value concatenate(const Values& parts, int64_t dim) {
  if (parts.size() == 1) return parts.front();
  Ints dims = parts.front().dims();
  int64_t length = 0;
  for (const Value& part : parts) {
    dims[dim] = part.dim(dim);
    expect(part.dims() == dims && part.dtype() == parts.front().dtype(),
           "concatenated values differ in one dim only", {parts.front().shape(), part.shape()});
    length += part.dim(dim);
  }
  dims[dim] = length;
  return Node::make(op::Concatenate{dim}, {parts.front().dtype(), dims}, parts);
}

Value stack_last(const Values& parts) {
  const Ints column = joined(parts.front().dims(), Ints{1});
  Values columns;
  for (const Value& part : parts) columns.push_back(reshape(part, column));
  return concatenate(columns, parts.front().rank());
}

Value reinterpret(const Value& vector, DType dtype) {
  if (vector.dtype() == dtype) return vector;
  expect(vector.rank() == 1 && vector.shape().bytes() % byte_size(dtype) == 0,
         "reinterpret takes a vector of whole elements", {vector.shape()});
  Value bits = vector;
  if (is_complex(vector.dtype())) bits = bitcast_vector(vector, real_type(vector.dtype()));
  if (vector.dtype() == DType::kBool) bits = convert(vector, DType::kU8);

  const DType plain = dtype == DType::kBool ? DType::kU8 : real_type(dtype);
  if (bits.dtype() != plain) bits = bitcast_vector(bits, plain);
  return is_complex(dtype) ? bitcast_vector(bits, dtype) : convert(bits, dtype);
}

Value neutral_element(Combiner combiner, DType dtype) {
  switch (combiner) {
    case Combiner::kSum: return constant(dtype, 0);
    case Combiner::kProduct: return constant(dtype, 1);
    case Combiner::kMax: return lowest(dtype);
    case Combiner::kMin: return highest(dtype);
  }
  throw std::logic_error("an unknown combiner");
}

Value reduce(Combiner combiner, const Value& x, IntSpan dims) {
  if (dims.empty()) return x;
  Ints sorted(dims.begin(), dims.end());
  std::ranges::sort(sorted);
  return Node::make(op::Reduce{combiner, sorted},
                    {x.dtype(), pick(x.dims(), other_dims(x.rank(), dims))},
                    {x, neutral_element(combiner, x.dtype())});
}

Value unreduce(const Value& reduced, const Value& like, IntSpan dims) {
  return broadcast_in_dims(reduced, like.dims(), other_dims(like.rank(), dims));
}

Value dot(const Value& left, const Value& right, int64_t batch_rank, int64_t left_dim,
          int64_t right_dim, Precision precision) {
  const Ints batch = range(0, batch_rank);
  expect(left.dtype() == right.dtype() && left.dim(left_dim) == right.dim(right_dim) &&
             pick(left.dims(), batch) == pick(right.dims(), batch),
         "dot's operands agree", {left.shape(), right.shape()});
  const Ints dims =
      joined(pick(left.dims(), other_dims(left.rank(), Ints{left_dim})),
             pick(right.dims(), other_dims(right.rank(), joined(batch, Ints{right_dim}))));
  return Node::make(op::Dot{batch_rank, left_dim, right_dim, precision}, {left.dtype(), dims},
                    {left, right});
}

Value gather(const Value& x, const Values& indices, IntSpan dims) {
  const Shape shape = gathered_shape(x, indices, dims);
  if (shape.size() == 0) return zeros(shape);
  expect(x.size() > 0, "gather has elements to choose from", {x.shape()});
  return Node::make(op::Gather{dims}, shape, {x, stack_last(indices)});
}

Value scatter(const Value& x, const Values& indices, IntSpan dims, const Value& updates) {
  return scatter_with(std::nullopt, x, indices, dims, updates);
}

Value scatter_reduce(Combiner combiner, const Value& x, const Values& indices, IntSpan dims,
                     const Value& updates) {
  return convert(scatter_with(combiner, to_math(x), indices, dims, to_math(updates)), x.dtype());
}

Value check_index(const Value& indices, int64_t lowest, int64_t highest, const char* blamed) {
  expect(indices.dtype() == DType::kI64, "checked indices are i64", {indices.shape()});
  if (indices.size() == 0) return indices;
  return Node::make(op::Check{blamed, true, lowest, highest}, indices.shape(), {indices});
}

Value check_that(const Value& x, const Value& condition, const char* message) {
  const Value is_broken = ~reduce(Combiner::kMin, condition, range(0, condition.rank()));
  const Value checked = Node::make(op::Check{message, false, 0, 0}, {DType::kI64, {}},
                                   {convert(is_broken, DType::kI64)});
  return select(checked == 0, x, 0);
}

std::array<Value, 2> sort(const Value& x, int64_t dim, bool descending) {
  const std::array shapes{x.shape(), x.shape().with(DType::kI64)};
  const Values sorted =
      Node::make_many(op::Sort{dim, descending}, shapes, {x, iota(shapes[1], dim)});
  return {sorted[0], sorted[1]};
}

Value fft(const Value& x) { return Node::make(op::Fft(), x.shape(), {x}); }

Value barrier(const Value& x) { return Node::make(op::Barrier(), x.shape(), {x}); }

Values custom_call(const char* target, Values operands, std::span<const Shape> results,
                   IntSpan parameters, int64_t in_place) {
  return Node::make_many(op::CustomCall{target, in_place, parameters}, results,
                         std::move(operands));
}

}  // namespace lockstep::graph
