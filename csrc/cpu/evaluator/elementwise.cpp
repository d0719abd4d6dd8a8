#include "cpu/evaluator/elementwise.h"

#include <algorithm>

namespace lockstep::cpu::evaluator {
namespace {

constexpr int64_t kSmallTile = 512;
// A tile that transposes takes whole cache lines.
constexpr int64_t kTransposedRows = 16;
constexpr int64_t kCopiedTileSize = 2048;

// An axis along which some array is dense that is not so along `columns`.
std::optional<size_t> find_transposed(const Axes& axes, const Axis& columns) {
  for (size_t i = 0; i < columns.strides.size(); ++i) {
    for (size_t axis = 0; std::abs(columns.strides[i]) > 1 && axis < axes.size(); ++axis) {
      if (axes[axis].strides[i] == 1 && axes[axis].size >= 4) return axis;
    }
  }
  return std::nullopt;
}

// Cuts arrays into tiles. The last array is the one that is written.
struct Tiling {
  Tiling(std::span<const Strided> arrays, IntSpan order, int64_t most, bool packs_rows)
      : grid(axes_of(arrays, arrays.back().dims, order, 2)), columns(take(grid, grid.size() - 1)) {
    const std::optional<size_t> transposed = find_transposed(grid, columns);
    row_axis = transposed.value_or(grid.size() - 1);
    if (!transposed && grid[row_axis].size * columns.size < kSmallTile)
      row_axis = std::ranges::max_element(grid, {}, &Axis::size) - grid.begin();
    rows = grid[row_axis];
    width = std::min(columns.size, transposed ? most / kTransposedRows : most);
    height = packs_rows && !transposed && suits_single_rows(rows, columns, width)
                 ? 1
                 : std::min(rows.size, most / width);
    grid[row_axis] = rows.in_pieces(height);
    grid.push_back(columns.in_pieces(width));
  }

  template <class Visit>
  void for_each(int64_t first, int64_t last, const Visit& visit) const {
    for (Cursor at(grid, rows.strides.size(), first); first < last; ++first, at.advance()) {
      visit(at.offsets(), rows.piece_length(at.index()[row_axis], height),
            columns.piece_length(at.index().back(), width));
    }
  }

  kernels::Steps steps(size_t array) const { return {rows.strides[array], columns.strides[array]}; }

  Axes grid;
  Axis columns;
  Axis rows;
  // Where the pieces of `rows` are in the grid. Those of `columns` come last.
  size_t row_axis;
  int64_t height;
  int64_t width;
};

// The last array gets the formula of the others.
class Pass {
 public:
  Pass(const Formula& formula, std::span<const Strided> arrays, IntSpan order)
      : formula_(formula), arrays_(arrays), tiling_(arrays, order, formula.tile_size(), true) {}

  int64_t tile_count() const { return Cursor::places(tiling_.grid); }
  int64_t work() const {
    return arrays_.back().size() * (1 + (std::ssize(formula_.instructions) / 4));
  }

  void compute(const kernels::Loops& loops, int64_t first, int64_t last) const {
    const size_t leaf_count = arrays_.size() - 1;
    const kernels::Steps steps = tiling_.steps(leaf_count);
    const int64_t bytes = byte_size(arrays_.back().dtype);
    std::byte* const data = arrays_.back().data();
    TileComputer computer(loops, formula_, arrays_.first(leaf_count), tiling_.rows, tiling_.columns,
                          tiling_.height * tiling_.width);
    tiling_.for_each(first, last, [&](IntSpan offsets, int64_t height, int64_t width) {
      std::byte* const out = data + (offsets.back() * bytes);
      const bool is_dense =
          (steps.column == 1 || width == 1) && (steps.row == width || height == 1);
      const std::byte* tile = computer.compute(offsets, height, width, is_dense ? out : nullptr);
      if (tile != out) loops.copy(out, steps, tile, {width, 1}, height, width, bytes);
    });
  }

 private:
  const Formula& formula_;
  std::span<const Strided> arrays_;
  Tiling tiling_;
};

void compute(const Processor& processor, const Formula& formula, std::span<const Strided> arrays,
             IntSpan order) {
  const Pass pass(formula, arrays, order);
  processor.for_each_share(pass.tile_count(), pass.work(), [&](int64_t first, int64_t last) {
    pass.compute(processor.loops, first, last);
  });
}

Strided copied(const Processor& processor, const Strided& x, IntSpan order) {
  Strided result = Strided::allocate(x.dtype, x.dims, order);
  copy(processor, x, result);
  return result;
}

}  // namespace

Words order_of_formula(std::span<const Strided> leaves, IntSpan dims) {
  constexpr int64_t kShortRow = 8;
  Words order = common_order(leaves, dims.size());
  if (std::ranges::is_sorted(order) || dims[order.back()] >= kShortRow ||
      dims.back() < 2 * kShortRow)
    return order;
  const bool has_short_rows = axes_of(leaves, dims, order, 1).back().size < kShortRow;
  return has_short_rows ? row_major_order(dims.size()) : order;
}

Strided apply(const Processor& processor, const Formula& formula, Arrays& leaves, DType dtype,
              IntSpan dims, IntSpan order) {
  const auto spare = std::ranges::find_if(leaves, [&](const Strided& leaf) {
    return leaf.dims.size() == dims.size() && byte_size(leaf.dtype) == byte_size(dtype) &&
           leaf.is_spare() && leaf.is_dense_in(order);
  });
  Strided result = spare != leaves.end() ? *spare : Strided::allocate(dtype, dims, order);
  result.dtype = dtype;
  leaves.push_back(std::move(result));
  compute(processor, formula, leaves, order);
  return std::move(leaves.back());
}

void compute_in_turns(const Processor& processor, std::span<const Assignment> assignments,
                      IntSpan order) {
  constexpr int64_t kWorkInATurn = 1 << 15;
  std::vector<Pass> passes;
  int64_t work = 0;
  for (const auto& [formula, arrays] : assignments)
    work += passes.emplace_back(formula, arrays, order).work();
  const int64_t turns = 1 + (work / kWorkInATurn);
  processor.for_each_share(turns, work, [&](int64_t first, int64_t last) {
    for (int64_t turn = first; turn < last; ++turn) {
      for (const Pass& pass : passes) {
        const int64_t tiles = pass.tile_count();
        pass.compute(processor.loops, tiles * turn / turns, tiles * (turn + 1) / turns);
      }
    }
  });
}

void copy(const Processor& processor, const Strided& from, const Strided& to) {
  if (to.size() == 0) return;
  const std::array arrays{from, to};
  const Words order = common_order({&to, 1}, to.dims.size());
  if (from.is_counter()) {
    compute(processor, {}, arrays, order);
    return;
  }
  const Tiling tiling(arrays, order, kCopiedTileSize, false);
  const int64_t bytes = byte_size(to.dtype);
  const std::byte* const source = from.data();
  std::byte* const target = to.data();
  processor.for_each_share(
      Cursor::places(tiling.grid), to.size(), [&](int64_t first, int64_t last) {
        tiling.for_each(first, last, [&](IntSpan offsets, int64_t height, int64_t width) {
          processor.loops.copy(target + (offsets[1] * bytes), tiling.steps(1),
                               source + (offsets[0] * bytes), tiling.steps(0), height, width,
                               bytes);
        });
      });
}

Strided dense(const Processor& processor, Strided x, IntSpan order) {
  if (x.is_dense_in(order)) return x;
  return copied(processor, x, order);
}

Strided writable(const Processor& processor, Strided x) {
  const Words order = row_major_order(x.dims.size());
  if (x.is_spare() && x.is_dense_in(order)) return x;
  return copied(processor, x, order);
}

Strided reshape(const Processor& processor, Strided x, IntSpan dims) {
  if (try_reshape(x, dims)) return x;
  x = row_major(processor, std::move(x));
  try_reshape(x, dims);
  return x;
}

Strided as_indices(const Processor& processor, Strided x) {
  if (x.dtype == DType::kI64) return row_major(processor, std::move(x));
  const Instruction widen{processor.loops.convert(x.dtype, DType::kI64), {}, 1};
  const IntSpan dims = x.dims;
  Arrays leaves{std::move(x)};
  return apply(processor, {{&widen, 1}, 2, sizeof(int64_t)}, leaves, DType::kI64, dims,
               row_major_order(dims.size()));
}

}  // namespace lockstep::cpu::evaluator
