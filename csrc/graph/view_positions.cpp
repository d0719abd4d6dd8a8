#include "graph/view_positions.h"

#include <algorithm>
#include <numeric>

#include "graph/arithmetic.h"

namespace lockstep::graph {
namespace {

// A memory as a table, and the places in it of a view's rows.
struct Rows {
  Rows(const Value& memory, const Value& first, const op::Strided& how, IntSpan dims)
      : length(how.row_length), table(reshape(memory, Ints{memory.size() / length, length})) {
    Ints sizes(dims.begin(), dims.end());
    sizes.back() /= length;
    const Shape shape(DType::kI64, sizes);
    places = broadcast(first, sizes);
    for (int64_t i = 0; i < shape.rank(); ++i) {
      const int64_t stride = how.strides[i] * (i + 1 == shape.rank() ? length : 1);
      if (stride != 0) advance(iota(shape, i), stride);
    }
  }

  void advance(const Value& steps, int64_t stride) {
    places = places + steps * integer_constant(DType::kI64, stride / length);
  }

  Value updated(std::optional<Combiner> combiner, const Value& elements) const {
    const Value rows = reshape(elements, joined(places.dims(), Ints{length}));
    return combiner ? scatter_reduce(*combiner, table, {places}, Ints{0}, rows)
                    : scatter(table, {places}, Ints{0}, rows);
  }

  int64_t length;
  Value table;
  Value places;
};

// Whether `x` was made from `memory` just as `model` was.
bool is_made_like(const Value& x, const Value& model, const Value& memory) {
  if (&model.result() == &memory.result()) return &x.result() == &memory.result();
  const Node& ours = x.node();
  const Node& theirs = model.node();
  return ours.op == theirs.op && x.shape() == model.shape() && ours.words() == theirs.words() &&
         std::ranges::equal(ours.operands, theirs.operands, [&](const Value& a, const Value& b) {
           return is_made_like(a, b, memory);
         });
}

}  // namespace

int64_t row_length(const Value& memory, const View& view, IntSpan dims) {
  if (view.strides[dims.back()] != 1) return 1;
  int64_t length = std::gcd(view.sizes[dims.back()], memory.size());
  for (const int64_t dim : dims.first(dims.size() - 1))
    length = std::gcd(length, view.strides[dim]);
  return view.offset % length == 0 ? length : 1;
}

Value strided_view(const Value& memory, const View& view, IntSpan dims) {
  const int64_t length = row_length(memory, view, dims);
  const Ints strides = pick(view.strides, dims);
  return Node::make(op::Strided{strides, length}, {view.dtype, pick(view.sizes, dims)},
                    {memory, index_scalar(view.offset / length)});
}

Value scatter_view(const Value& memory, const View& view, IntSpan dims, const Value& elements) {
  const int64_t length = row_length(memory, view, dims);
  const Rows rows(memory, index_scalar(view.offset / length), {pick(view.strides, dims), length},
                  pick(view.sizes, dims));
  return reshape(rows.updated(std::nullopt, elements), memory.dims());
}

Value gather_strided(const Value& memory, const Value& first_row, const op::Strided& how,
                     IntSpan dims) {
  const Rows rows(memory, first_row, how, dims);
  return reshape(gather(rows.table, {rows.places}, Ints{0}), dims);
}

Value scatter_within_view(const Value& memory, const View& view, const Value& value) {
  constexpr int64_t kFewestParts = 8;
  const Values& operands = value.node().operands;
  if (value.node().op != Op::kScatter || kFewestParts * operands[2].size() > value.size() ||
      !is_made_like(operands[0], read_view(memory, view), memory))
    return {};
  const auto how = value.node().as<op::Scatter>();
  const Value& indices = operands[1];
  const int64_t index_rank = indices.rank() - 1;
  const IntSpan index_dims = IntSpan(indices.dims()).first(index_rank);

  // The last dims of the updates become one, as far as they are adjacent in the memory.
  Ints window = other_dims(value.rank(), how.dims);
  int64_t run = 1;
  for (; !window.empty() && view.strides[window.back()] == run; window.pop_back())
    run *= view.sizes[window.back()];
  int64_t length = std::gcd(run, memory.size());
  for (const int64_t dim : joined(how.dims, window)) length = std::gcd(length, view.strides[dim]);
  if (view.offset % length != 0) length = 1;

  // Where they would go if all indices were 0.
  const Ints strides = joined(joined(Ints(index_rank), pick(view.strides, window)), Ints{1});
  Rows rows(memory, index_scalar(view.offset / length), {strides, length},
            joined(joined(index_dims, pick(view.sizes, window)), Ints{run}));
  for (int64_t i = 0; i < std::ssize(how.dims); ++i) {
    const Value index = reshape(narrow(indices, index_rank, i, 1), index_dims);
    rows.advance(
        broadcast_in_dims(convert(index, DType::kI64), rows.places.dims(), range(0, index_rank)),
        view.strides[how.dims[i]]);
  }
  return reshape(rows.updated(how.combiner, operands[2]), memory.dims());
}

}  // namespace lockstep::graph
