// What the plugin's partitioner needs of a function.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

// Finds the indices that only count along a dim, so that a split of that dim needs no gathering.
Function batch_indexing(const Function& function);

// ATen stacks by a join along the next dim, which a reshape then cuts up. If that dim is split, as
// a batch is, all parts would be gathered. So the parts are reshaped instead.
Function reshape_before_joining(const Function& function);

// The compiler would merge equal constant arrays, and a tiling would spread through them to values
// that only share a shape. So the floats that fill arrays become scalars.
Function hide_fills(const Function& function);

// Whether `x` is a parameter that no device has whole, perhaps converted or transposed.
bool is_split_weight(const Value& x);

// Has such a weight gathered anew for each product, so that the forward pass's copies are not all
// kept for the backward pass.
Function regather_weights(const Function& function);

// Where the splits of an elementwise op's operands exclude each other, as a batch's and a bias's
// do, the lighter gives way. The partitioner might move the heavier, and all that is computed from
// it.
Function move_lighter_operands(const Function& function, int64_t devices);

// The last pass. It keeps manual values apart from the others, and pins the tiling of each output
// that depends on no tiled value, and of the checks' extremes, which come last. An output is free
// unless it is then a kRetile.
Function settle_tilings(const Function& function, size_t outputs_of_key, int64_t devices);

}  // namespace lockstep::graph
