#include "ops/windows.h"

namespace lockstep::ops::windows {
namespace {

using graph::Combiner;

Value number(int64_t integer) { return integer_constant(DType::kI32, integer); }

// An image or its gradient as [plane, position].
Value planes_of(const Tensor& image, int64_t rank) {
  require(image.numel() > 0, kNoElements);
  const int64_t positions = graph::product(image.sizes().slice(image.dim() - rank));
  require(positions <= INT32_MAX / 2, "an image this large");
  return reshape(tensor::read(image), Ints{image.numel() / positions, positions});
}

// The cells of every window, as arrays of [window, cell].
class Cells {
 public:
  // `sizes` holds the windows' count along each dim, and then their most cells along each.
  explicit Cells(const Ints& sizes)
      : grid_(DType::kI32, sizes),
        rank_(grid_.rank() / 2),
        positions_(zeros(grid_)),
        inside_(positions_ == 0),
        padded_(inside_) {}

  Value window(int64_t dim) const { return iota(grid_, dim); }
  Value cell(int64_t dim) const { return iota(grid_, rank_ + dim); }

  // Adds the next dim, in which a window stops short of `end`.
  void add(const Value& coordinate, int64_t size, const Value& end, int64_t padding = 0) {
    positions_ = positions_ * number(size) + coordinate;
    inside_ = inside_ & (coordinate >= 0) & (coordinate < end);
    padded_ = padded_ & (coordinate < end + number(padding));
  }

  Value positions() const { return table(select(inside_, positions_, 0)); }
  Value inside() const { return table(inside_); }
  Value count(bool with_padding, DType dtype) const {
    return convert(sum(convert(table(with_padding ? padded_ : inside_), DType::kI32), Ints{1}),
                   dtype);
  }

 private:
  Value table(const Value& x) const {
    const int64_t windows = graph::product(graph::IntSpan(grid_.dims()).first(rank_));
    return reshape(x, Ints{windows, x.size() / windows});
  }

  graph::Shape grid_;
  int64_t rank_;
  Value positions_, inside_, padded_;
};

Ints space_of(const Tensor& image, int64_t rank) {
  return image.sizes().slice(image.dim() - rank).vec();
}

// `given` starts with the kernel's size, the stride and the padding.
Cells sliding(const Tensor& input, const Tensor& output, int64_t rank, Arguments given,
              const c10::IValue& dilations) {
  const auto at_dim = [](const c10::IValue& list, int64_t dim) {
    const Ints numbers = list.toIntVector();
    return numbers[numbers.size() == 1 ? 0 : dim];
  };
  Ints sizes = space_of(output, rank);
  for (int64_t dim = 0; dim < rank; ++dim) sizes.push_back(at_dim(given[0], dim));
  Cells cells(sizes);
  for (int64_t dim = 0; dim < rank; ++dim) {
    const int64_t stride = at_dim(given[given[1].toIntVector().empty() ? 0 : 1], dim);
    const int64_t padding = at_dim(given[2], dim);
    const int64_t size = space_of(input, rank)[dim];
    cells.add(cells.window(dim) * number(stride) +
                  cells.cell(dim) * number(at_dim(dilations, dim)) - number(padding),
              size, number(size), padding);
  }
  return cells;
}

Cells adaptive(const Tensor& input, const Tensor& output, int64_t rank) {
  const Ints from = space_of(input, rank);
  const Ints to = space_of(output, rank);
  Ints sizes = to;
  for (int64_t dim = 0; dim < rank; ++dim) {
    require(to[dim] > 0 && (from[dim] + 1) * to[dim] <= INT32_MAX, "an image this large");
    sizes.push_back((from[dim] / to[dim]) + (from[dim] % to[dim] == 0 ? 0 : 2));
  }
  Cells cells(sizes);
  for (int64_t dim = 0; dim < rank; ++dim) {
    const Value scaled = cells.window(dim) * number(from[dim]);
    cells.add(scaled / number(to[dim]) + cells.cell(dim), from[dim],
              (scaled + number(from[dim] + to[dim] - 1)) / number(to[dim]));
  }
  return cells;
}

// An array of [window, cell], repeated for each plane.
Value in_planes(const Value& table, const Value& like) { return unreduce(table, like, Ints{2}); }

Value planes_first(const Value& x) { return transpose(x, Ints{1, 0}); }

void take_greatest(const Value& planes, const Cells& cells, Outputs& out) {
  const Ints across{1};
  const Value values = gather(planes, {cells.positions()}, across);
  const Value inside = in_planes(cells.inside(), values);
  const Value positions = in_planes(cells.positions(), values);
  const Value top = reduce(Combiner::kMax, select(inside, values, lowest(values.dtype())), across);
  // Eager takes the first of equals, but the last NaN.
  const Value first = reduce(
      Combiner::kMin,
      select(inside & (values == unreduce(top, values, across)), positions, highest(DType::kI32)),
      across);
  const Value last_nan =
      reduce(Combiner::kMax, select(inside & is_nan(values), positions, -1), across);
  out.put(0, planes_first(top));
  out.put(1, planes_first(select(last_nan >= 0, last_nan, first)));
}

// `given` is whether padding counts, and a divisor or none.
Value divisors(const Cells& cells, Arguments given, DType dtype) {
  const Value counts = cells.count(given[0].toBool(), dtype);
  return given[1].isNone()
             ? counts
             : broadcast(constant(dtype, static_cast<double>(given[1].toInt())), counts.dims());
}

void take_means(const Value& planes, const Cells& cells, Arguments given, Outputs& out) {
  const Value values = gather(to_math(planes), {cells.positions()}, Ints{1});
  const Value totals = sum(select(in_planes(cells.inside(), values), values, 0), Ints{1});
  out.put(0,
          planes_first(totals / unreduce(divisors(cells, given, totals.dtype()), totals, Ints{1})));
}

void spread_means(const Value& grad, const Cells& cells, Arguments given, Outputs& out) {
  const Value slopes = planes_first(to_math(grad));
  const Value shares = slopes / unreduce(divisors(cells, given, slopes.dtype()), slopes, Ints{1});
  const Value positions = cells.positions();
  const Value updates =
      broadcast_in_dims(shares, graph::joined(positions.dims(), Ints{grad.dim(0)}), Ints{0, 2});
  const graph::Shape shape(slopes.dtype(), {grad.dim(0), out[0].numel() / grad.dim(0)});
  out.put(0, scatter_add(zeros(shape), {positions}, Ints{1},
                         select(in_planes(cells.inside(), updates), updates, 0)));
}

std::array<c10::IValue, 2> by_own_count() { return {false, {}}; }

}  // namespace

void max_pool(Arguments arguments, Outputs& out, int64_t rank) {
  const Tensor& input = arguments[0].toTensor();
  take_greatest(planes_of(input, rank),
                sliding(input, out[0], rank, arguments.subspan(1), arguments[4]), out);
}

void adaptive_max_pool(Arguments arguments, Outputs& out, int64_t rank) {
  const Tensor& input = arguments[0].toTensor();
  take_greatest(planes_of(input, rank), adaptive(input, out[0], rank), out);
}

void max_pool_backward(Arguments arguments, Outputs& out, int64_t rank) {
  const Value grad = to_math(planes_of(arguments[0].toTensor(), rank));
  const Value positions = planes_of(arguments.back().toTensor(), rank);
  require(positions.dims() == grad.dims(), kShapes);
  const graph::Shape shape(grad.dtype(), {grad.dim(0), out[0].numel() / grad.dim(0)});
  out.put(0, scatter_add(zeros(shape), {iota(positions.shape(), 0), positions}, Ints{0, 1}, grad));
}

void average_pool(Arguments arguments, Outputs& out, int64_t rank) {
  const Tensor& input = arguments[0].toTensor();
  take_means(planes_of(input, rank), sliding(input, out[0], rank, arguments.subspan(1), Ints{1}),
             arguments.last(2), out);
}

void average_pool_backward(Arguments arguments, Outputs& out, int64_t rank) {
  const Tensor& grad = arguments[0].toTensor();
  spread_means(planes_of(grad, rank), sliding(out[0], grad, rank, arguments.subspan(2), Ints{1}),
               arguments.last(2), out);
}

void adaptive_average_pool(Arguments arguments, Outputs& out, int64_t rank) {
  const Tensor& input = arguments[0].toTensor();
  take_means(planes_of(input, rank), adaptive(input, out[0], rank), by_own_count(), out);
}

void adaptive_average_pool_backward(Arguments arguments, Outputs& out, int64_t rank) {
  const Tensor& grad = arguments[0].toTensor();
  spread_means(planes_of(grad, rank), adaptive(out[0], grad, rank), by_own_count(), out);
}

}  // namespace lockstep::ops::windows
