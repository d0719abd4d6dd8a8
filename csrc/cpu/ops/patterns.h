// What a value that is still pending was made from. A kernel that takes those parts saves a pass
// over memory, and gives the same bits, so it does not matter where a graph was cut.
//
// Each is empty for any other value, and in SPMD mode, which could not split such a call.
#pragma once

#include <optional>

#include "graph/node.h"

namespace lockstep::cpu {

// For a matrix as nll_loss records its gradient, each row's one number and its place.
graph::Values as_one_in_each_row(const graph::Value& x);

// For the cast of an f32 array that exists already, such as a weight under autocast, that array.
graph::Value before_narrowing(const graph::Value& x);

// For a bf16 array that was widened, that array.
graph::Value before_widening(const graph::Value& x);

// For [batch, head, position, feature] in which each head is repeated, as libraries do for the
// queries that share it, the distinct heads.
graph::Value before_repeating_heads(const graph::Value& x);

// For f32 arrays that were all multiplied by one number, as clipping and DDP do with gradients, the
// arrays before that and then the number. An array is bf16 if it was widened from that.
graph::Values before_scaling(const graph::Values& arrays);

// Zeros, but for the join of `parts` from `start` to `end` of one dim.
struct WindowInZeros {
  graph::Values parts;
  int64_t dim, start, end;
};

// For the gradient of a slice that takes a quarter of its tensor or more.
std::optional<WindowInZeros> as_window_in_zeros(const graph::Value& x);

}  // namespace lockstep::cpu
