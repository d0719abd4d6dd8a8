// Strided views, as graph operations on the memory that they look at.
#pragma once

#include "graph/node.h"

namespace lockstep::graph {

// A tensor's place in its storage. It has at least one element.
struct View {
  DType dtype;
  IntSpan sizes;
  IntSpan strides;
  int64_t offset;

  // The bytes from the first element to the end of the last.
  int64_t begin() const { return offset * byte_size(dtype); }
  int64_t end() const;

  bool is_contiguous() const;
  // Whether the elements fill [begin, end) once each, in any order of dims.
  bool is_dense() const;

  // The dims from the greatest stride to the least.
  Ints memory_order() const;

  // The same elements, in memory that starts `bytes` later.
  View relative_to(int64_t bytes) const {
    return {dtype, sizes, strides, offset - (bytes / byte_size(dtype))};
  }
};

// `memory` has the view's dtype and any shape; its row-major order is the order in memory. Offsets
// become scalars, so a view that moves from step to step does not cause a compile. With
// `fixes_offsets`, those of a few large parts are constants: a partitioner gathers a dim that is
// sliced at a scalar.
Value read_view(const Value& memory, const View& view, bool fixes_offsets = false);

// Returns `memory`, in its own shape, after a write of `value` through `view`.
Value write_view(const Value& memory, const View& view, const Value& value,
                 bool fixes_offsets = false);

}  // namespace lockstep::graph
