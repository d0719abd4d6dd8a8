// The evaluator's values, and the nodes that only look at one in another way.
#pragma once

#include <optional>

#include "cpu/kernels/call.h"
#include "graph/node.h"
#include "runtime/memory.h"

namespace lockstep::cpu::evaluator {

using graph::DType;
using graph::IntSpan;
using graph::Words;

struct Block {
  runtime::Memory memory;
  int64_t bytes;
  // That of the argument which it came as, if any.
  std::optional<graph::Shape> shape;
  // By a kernel that has returned before its work was done.
  bool is_being_written = false;
};

// An order lists dims from the outermost in memory to the innermost.
Words row_major_order(size_t rank);

struct Strided {
  static Strided allocate(DType dtype, IntSpan dims, IntSpan order);
  static Strided allocate(DType dtype, IntSpan dims) {
    return allocate(dtype, dims, row_major_order(dims.size()));
  }
  // Of row-major memory that it must not change.
  static Strided borrow(graph::Shape shape, const void* data);
  static Strided own(graph::Shape shape, runtime::Memory memory);
  static Strided iota(graph::Shape shape, int64_t dim);

  int64_t size() const { return graph::product(dims); }
  // It then has no memory, and each element is its own offset.
  bool is_counter() const { return base == nullptr; }
  std::byte* data() const { return base + (offset * byte_size(dtype)); }
  // It must be row-major.
  kernels::Array array() const { return {data(), dtype, dims}; }

  bool is_dense_in(IntSpan order) const;
  bool is_row_major() const { return is_dense_in(row_major_order(dims.size())); }
  bool repeats_elements() const;
  // Whether it fills a block that nothing else sees, and so may be overwritten.
  bool is_spare() const;

  DType dtype = DType::kToken;
  // They must outlive it.
  IntSpan dims;
  Words strides;
  std::byte* base = nullptr;
  int64_t offset = 0;
  std::shared_ptr<Block> block;
};

using Arrays = std::vector<Strided, graph::Recycler<Strided>>;

// Whether any of them has that rank, and holds each of its elements once.
bool has_whole(std::span<const Strided> arrays, size_t rank);

// The order that suits a pass over those of them that have that rank.
Words common_order(std::span<const Strided> arrays, size_t rank);

// In these, `dims` are the result's.
Strided broadcast(Strided x, IntSpan dims, IntSpan placement);
Strided transpose(Strided x, IntSpan dims, IntSpan permutation);
Strided slice(Strided x, IntSpan dims, IntSpan starts);
Strided reverse(Strided x, IntSpan reversed);
// The join of those along `dim`, if they lie in one block as its parts would, and it is dense.
std::optional<Strided> joined_in_place(std::span<const Strided> parts, IntSpan dims, int64_t dim);
// False, with no change, if that would take a copy.
bool try_reshape(Strided& x, IntSpan dims);

}  // namespace lockstep::cpu::evaluator
