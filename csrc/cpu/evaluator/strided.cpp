#include "cpu/evaluator/strided.h"

#include <algorithm>
#include <numeric>
#include <ranges>

namespace lockstep::cpu::evaluator {
namespace {

Words dense_strides(IntSpan dims, IntSpan order) {
  Words strides(dims.size());
  int64_t stride = 1;
  for (const int64_t dim : std::views::reverse(order)) {
    strides[dim] = stride;
    stride *= dims[dim];
  }
  return strides;
}

std::shared_ptr<Block> share(Block block) {
  return std::allocate_shared<Block>(graph::Recycler<Block>(), std::move(block));
}

// Dims along which it does not move keep their places.
Words order_of(const Strided& x) {
  Words order = row_major_order(x.dims.size());
  const auto moves = [&](int64_t dim) { return x.dims[dim] > 1 && x.strides[dim] != 0; };
  for (size_t i = 0; i < order.size(); ++i) {
    for (size_t j = i + 1; moves(order[i]) && j < order.size(); ++j) {
      if (moves(order[j]) && std::abs(x.strides[order[j]]) > std::abs(x.strides[order[i]]))
        std::swap(order[i], order[j]);
    }
  }
  return order;
}

bool has_a_say(const Strided& x, size_t rank) { return x.dims.size() == rank && !x.is_counter(); }

}  // namespace

Words row_major_order(size_t rank) {
  Words order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Strided Strided::allocate(DType dtype, IntSpan dims, IntSpan order) {
  const int64_t bytes = graph::product(dims) * byte_size(dtype);
  auto block = share({runtime::Memory::on_host(bytes), bytes});
  std::byte* const data = block->memory.host_data();
  return {dtype, dims, dense_strides(dims, order), data, 0, std::move(block)};
}

Strided Strided::borrow(graph::Shape shape, const void* data) {
  return {shape.dtype(), shape.dims(), dense_strides(shape.dims(), row_major_order(shape.rank())),
          static_cast<std::byte*>(const_cast<void*>(data))};
}

Strided Strided::own(graph::Shape shape, runtime::Memory memory) {
  Strided x = borrow(shape, memory.host_data());
  x.block = share({std::move(memory), shape.bytes(), shape});
  return x;
}

Strided Strided::iota(graph::Shape shape, int64_t dim) {
  Strided x{shape.dtype(), shape.dims(), Words(shape.rank())};
  x.strides[dim] = 1;
  return x;
}

bool Strided::is_dense_in(IntSpan order) const {
  int64_t stride = 1;
  for (const int64_t dim : std::views::reverse(order)) {
    if (dims[dim] != 1 && strides[dim] != stride) return false;
    stride *= dims[dim];
  }
  return !is_counter();
}

bool Strided::repeats_elements() const {
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    if (dims[dim] > 1 && strides[dim] == 0) return true;
  }
  return false;
}

bool Strided::is_spare() const {
  return block.use_count() == 1 && size() * byte_size(dtype) == block->bytes &&
         is_dense_in(order_of(*this));
}

bool has_whole(std::span<const Strided> arrays, size_t rank) {
  return std::ranges::any_of(
      arrays, [&](const Strided& x) { return has_a_say(x, rank) && !x.repeats_elements(); });
}

// An array that is not row-major came so from a kernel, and the next kernel most likely wants the
// same. Those that repeat elements are cheap to read in any order, and have the lesser say.
Words common_order(std::span<const Strided> arrays, size_t rank) {
  if (rank < 2) return row_major_order(rank);
  const bool is_any_whole = has_whole(arrays, rank);
  for (const Strided& x : arrays) {
    if (!has_a_say(x, rank) || (is_any_whole && x.repeats_elements())) continue;
    if (Words order = order_of(x); !std::ranges::is_sorted(order)) return order;
  }
  return row_major_order(rank);
}

Strided broadcast(Strided x, IntSpan dims, IntSpan placement) {
  Words strides(dims.size());
  for (size_t i = 0; i < placement.size(); ++i)
    strides[placement[i]] = x.dims[i] == 1 ? 0 : x.strides[i];
  x.dims = dims;
  x.strides = std::move(strides);
  return x;
}

Strided transpose(Strided x, IntSpan dims, IntSpan permutation) {
  Words strides(dims.size());
  for (size_t i = 0; i < dims.size(); ++i) strides[i] = x.strides[permutation[i]];
  x.dims = dims;
  x.strides = std::move(strides);
  return x;
}

Strided slice(Strided x, IntSpan dims, IntSpan starts) {
  x.offset = std::inner_product(starts.begin(), starts.end(), x.strides.begin(), x.offset);
  x.dims = dims;
  return x;
}

Strided reverse(Strided x, IntSpan reversed) {
  for (const int64_t dim : reversed) {
    x.offset += (x.dims[dim] - 1) * x.strides[dim];
    x.strides[dim] = -x.strides[dim];
  }
  return x;
}

std::optional<Strided> joined_in_place(std::span<const Strided> parts, IntSpan dims, int64_t dim) {
  const Strided& first = parts.front();
  const auto is_beside = [&](const Strided& part) {
    return part.block == first.block && part.size() > 0;
  };
  if (parts.size() < 2 || !first.block || !std::ranges::all_of(parts, is_beside))
    return std::nullopt;
  Strided whole = first;
  whole.dims = dims;
  if (first.dims[dim] == 1) whole.strides[dim] = parts[1].offset - first.offset;
  if (!whole.is_dense_in(order_of(whole))) return std::nullopt;
  int64_t offset = whole.offset;
  for (const Strided& part : parts) {
    if (part.base != whole.base || part.offset != offset) return std::nullopt;
    for (size_t i = 0; i < dims.size(); ++i) {
      if (part.dims[i] > 1 && part.strides[i] != whole.strides[i]) return std::nullopt;
    }
    offset += part.dims[dim] * whole.strides[dim];
  }
  return whole;
}

// From the innermost dim outwards, each new one is cut from a run of evenly spaced elements.
bool try_reshape(Strided& x, IntSpan dims) {
  Words strides(dims.size());
  size_t unused = x.dims.size();
  int64_t length = 1;
  int64_t stride = 1;
  for (size_t dim = dims.size(); dim-- > 0;) {
    while (length % dims[dim] != 0) {
      --unused;
      if (length == 1) {
        stride = x.strides[unused];
      } else if (x.dims[unused] != 1 && x.strides[unused] != length * stride) {
        return false;
      }
      length *= x.dims[unused];
    }
    strides[dim] = stride;
    stride *= dims[dim];
    length /= dims[dim];
  }
  x.dims = dims;
  x.strides = std::move(strides);
  return true;
}

}  // namespace lockstep::cpu::evaluator
