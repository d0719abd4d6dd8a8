// Reads and writes a view by the positions of its elements. That serves any strides, and takes the
// time of those elements however large the memory is.
#pragma once

#include "graph/view.h"

namespace lockstep::graph {

// In these three, `dims` are those along which the view moves, in the order that the elements have.
// Even overlapping windows may be made of whole rows of their memory, if those are short enough.
int64_t row_length(const Value& memory, const View& view, IntSpan dims);
Value strided_view(const Value& memory, const View& view, IntSpan dims);
Value scatter_view(const Value& memory, const View& view, IntSpan dims, const Value& elements);

// What an op::Strided with those operands and `dims` gives.
Value gather_strided(const Value& memory, const Value& first_row, const op::Strided& how,
                     IntSpan dims);

// As `write_view`, if `value` is a pending scatter of a few elements into that very view, as of a
// token into one layer of a cache. Otherwise empty. Call it under the device's mutex.
Value scatter_within_view(const Value& memory, const View& view, const Value& value);

}  // namespace lockstep::graph
