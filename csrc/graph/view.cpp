#include "graph/view.h"

#include <algorithm>
#include <optional>

#include "graph/arithmetic.h"
#include "graph/view_positions.h"

namespace lockstep::graph {
namespace {

// The dims along which a view moves through memory, from the greatest stride to the least.
Ints moving_dims(const View& view) {
  Ints dims = view.memory_order();
  std::erase_if(dims, [&](int64_t dim) { return view.sizes[dim] == 1 || view.strides[dim] == 0; });
  return dims;
}

// Most views are a box within their memory, once that is reshaped to a grid to suit their strides.
struct Box {
  Ints grid;
  Ints starts;
  Ints sizes;

  Values start_scalars(bool fixes_offsets) const {
    constexpr int64_t kFewParts = 8;
    Values scalars;
    for (size_t i = 0; i < grid.size(); ++i) {
      const bool is_large_part = sizes[i] > 1 && kFewParts * sizes[i] >= grid[i] &&
                                 (starts[i] % sizes[i] == 0 || starts[i] + sizes[i] == grid[i]);
      scalars.push_back(sizes[i] == grid[i] || (fixes_offsets && is_large_part)
                            ? integer_constant(DType::kI64, starts[i])
                            : index_scalar(starts[i]));
    }
    return scalars;
  }
};

// For a view that has some of the memory's dims whole and one place in the others, as `x[:, i]`
// has. A reshape would copy memory that lies in another order, once for each `i`.
std::optional<Box> find_selection(const View& view, const Ints& dims, const Ints& memory_dims) {
  if (dims.size() >= memory_dims.size()) return std::nullopt;
  const Ints strides = row_major_strides(memory_dims);
  Box box{memory_dims};
  auto next = dims.begin();
  for (size_t i = 0; i < strides.size(); ++i) {
    const bool moves = next != dims.end() && view.strides[*next] == strides[i] &&
                       view.sizes[*next] == memory_dims[i];
    box.starts.push_back(view.offset / strides[i] % memory_dims[i]);
    box.sizes.push_back(moves ? view.sizes[*next++] : 1);
    if (moves && box.starts.back() != 0) return std::nullopt;
  }
  return next == dims.end() ? std::optional(box) : std::nullopt;
}

std::optional<Box> find_box(const View& view, const Ints& dims, const Value& memory) {
  if (std::optional<Box> selection = find_selection(view, dims, memory.dims())) return selection;
  const int64_t memory_size = memory.size();
  Ints strides = pick(view.strides, dims);
  Box box{.sizes = pick(view.sizes, dims)};
  if (strides.empty() || strides.back() != 1) {
    strides.push_back(1);
    box.sizes.push_back(1);
  }
  // The last row of the grid may reach past the end of the memory.
  int64_t extent = (memory_size + strides.front() - 1) / strides.front() * strides.front();
  // Padding copies all of it, which takes longer than indexing long rows, or a diagonal.
  constexpr int64_t kMany = 8;
  if (extent != memory_size && !dims.empty() &&
      (kMany * product(box.sizes) < memory_size || row_length(memory, view, dims) >= kMany))
    return std::nullopt;
  int64_t offset = view.offset;
  for (size_t i = 0; i < strides.size(); ++i) {
    if (extent % strides[i] != 0) return std::nullopt;
    box.grid.push_back(extent / strides[i]);
    box.starts.push_back(offset / strides[i]);
    if (box.starts[i] + box.sizes[i] > box.grid[i]) return std::nullopt;
    extent = strides[i];
    offset %= strides[i];
  }
  return box;
}

Value as_grid(const Value& memory, const Box& box) {
  const int64_t missing = product(box.grid) - memory.size();
  if (missing == 0) return reshape(memory, box.grid);
  return reshape(pad(flatten(memory), constant_like(memory, 0), Ints{0}, Ints{missing}), box.grid);
}

// The length of the run of memory that a view should be taken from, or 0 for all of it. One that is
// no box of the memory as it is, such as a parameter in a flat buffer, would otherwise pad the
// whole buffer or index every element.
int64_t length_to_cut_out(const View& view, const std::optional<Box>& box, int64_t memory_size) {
  if (box && product(box->grid) == memory_size) return 0;
  const int64_t length = (view.end() - view.begin()) / byte_size(view.dtype);
  return 2 * length <= memory_size || (length < memory_size && view.is_dense()) ? length : 0;
}

Box run_of(const View& view, int64_t length, int64_t memory_size) {
  return {{memory_size}, {view.offset}, {length}};
}

// For a view that has all of one `memory[i]` in a shape of its own, as attention's heads have of a
// stack of queries, keys and values.
std::optional<Box> find_slab(const View& view, const Value& memory) {
  if (memory.rank() < 2) return std::nullopt;
  const int64_t size = memory.size() / memory.dim(0);
  if (product(view.sizes) != size || view.offset % size != 0 || !view.is_dense())
    return std::nullopt;
  Box box{memory.dims(), Ints(memory.rank()), memory.dims()};
  box.starts.front() = view.offset / size;
  box.sizes.front() = 1;
  return box;
}

Value read_box(const Value& memory, const Box& box, bool fixes_offsets) {
  return dynamic_slice(as_grid(memory, box), box.start_scalars(fixes_offsets), box.sizes);
}

Value write_box(const Value& memory, const Box& box, const Value& elements, bool fixes_offsets) {
  Value updated = dynamic_update_slice(as_grid(memory, box), reshape(elements, box.sizes),
                                       box.start_scalars(fixes_offsets));
  if (updated.size() != memory.size()) updated = narrow(flatten(updated), 0, 0, memory.size());
  return reshape(updated, memory.dims());
}

// The permutation that sorts `dims`.
Ints sorting_permutation(const Ints& dims) {
  Ints order = range(0, std::ssize(dims));
  std::ranges::sort(order, {}, [&](int64_t i) { return dims[i]; });
  return order;
}

}  // namespace

int64_t View::end() const {
  int64_t last = offset;
  for (size_t i = 0; i < sizes.size(); ++i) last += (sizes[i] - 1) * strides[i];
  return (last + 1) * byte_size(dtype);
}

bool View::is_contiguous() const {
  int64_t expected = 1;
  for (size_t i = sizes.size(); i-- > 0;) {
    if (sizes[i] != 1 && strides[i] != expected) return false;
    expected *= sizes[i];
  }
  return true;
}

bool View::is_dense() const {
  if (is_contiguous()) return true;
  const Ints order = memory_order();
  return View{dtype, pick(sizes, order), pick(strides, order), 0}.is_contiguous();
}

Ints View::memory_order() const {
  Ints order = range(0, std::ssize(sizes));
  if (!is_contiguous()) {
    std::ranges::sort(order, {}, [&](int64_t dim) { return std::pair(-strides[dim], dim); });
  }
  return order;
}

Value read_view(const Value& memory, const View& view, bool fixes_offsets) {
  if (product(view.sizes) == memory.size()) {
    if (view.is_contiguous()) return reshape(memory, view.sizes);
    if (view.is_dense()) {
      const Ints order = view.memory_order();
      return transpose(reshape(memory, pick(view.sizes, order)), inverse_permutation(order));
    }
  }
  if (const std::optional<Box> slab = find_slab(view, memory)) {
    return read_view(read_box(memory, *slab, fixes_offsets), view.relative_to(view.begin()),
                     fixes_offsets);
  }
  const Ints dims = moving_dims(view);
  const std::optional<Box> box = find_box(view, dims, memory);
  if (const int64_t length = length_to_cut_out(view, box, memory.size()); length > 0) {
    return read_view(read_box(memory, run_of(view, length, memory.size()), fixes_offsets),
                     view.relative_to(view.begin()), fixes_offsets);
  }
  Value elements = box ? read_box(memory, *box, fixes_offsets) : strided_view(memory, view, dims);
  const Ints order = sorting_permutation(dims);
  elements = transpose(reshape(elements, pick(view.sizes, dims)), order);
  if (elements.size() == product(view.sizes)) return reshape(elements, view.sizes);
  return broadcast_in_dims(elements, view.sizes, pick(dims, order));
}

Value write_view(const Value& memory, const View& view, const Value& value, bool fixes_offsets) {
  const Ints dims = moving_dims(view);
  const std::optional<Box> box = find_box(view, dims, memory);
  if (const int64_t length = length_to_cut_out(view, box, memory.size()); length > 0) {
    const Box run = run_of(view, length, memory.size());
    const Value updated = write_view(read_box(memory, run, fixes_offsets),
                                     view.relative_to(view.begin()), value, fixes_offsets);
    return write_box(memory, run, updated, fixes_offsets);
  }
  const Ints order = sorting_permutation(dims);
  // Only fills may write through a dim of stride 0, so any one of its elements will do.
  Ints distinct(view.sizes.size(), 1);
  for (const int64_t dim : dims) distinct[dim] = view.sizes[dim];
  Value elements = slice(value, Ints(distinct.size()), distinct);
  elements =
      transpose(reshape(elements, pick(distinct, pick(dims, order))), inverse_permutation(order));

  return box ? write_box(memory, *box, elements, fixes_offsets)
             : scatter_view(memory, view, dims, elements);
}

}  // namespace lockstep::graph
