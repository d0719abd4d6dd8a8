// Fused attention and its gradient, on values.
#pragma once

#include "graph/node.h"

namespace lockstep::ops {

struct Heads {
  // As [batch, head, position, feature]. Consecutive heads of the query may share a key's head.
  graph::Value q, k, v;
  // Empty, or of rank 4, to be broadcast and added to the scores.
  graph::Value mask;
  double scale;
  bool is_causal;
  // Whether the query lies in memory as [batch, position, head, feature].
  bool heads_are_inner = false;
  // The same for the key.
  bool key_heads_are_inner = false;
  double dropout = 0;
  // With dropout, what tensor::reserve_random_bits gave for all the scores.
  graph::Value draws;
};

// The portable code, which holds the scores of a block of rows at a time, or if `is_whole` of all.
// The results are as those of hooks::attention and hooks::attention_backward.
graph::Values attend(const Heads& heads, bool is_whole = false);

struct AttentionGradient {
  graph::Value grad, output, log_total;
  // If so, a fourth result is the mask's gradient.
  bool is_for_mask = false;
  // Whether `log_total` is of these keys alone, as it is not in a ring of ranks.
  bool has_all_keys = false;
};
graph::Values attend_backward(const Heads& heads, const AttentionGradient& given,
                              bool is_whole = false);

// Sums gradients of scores over the dims along which the mask is broadcast, and keeps the rank.
graph::Value summed_for_mask(const Heads& heads, const graph::Value& slopes);

// What dropout multiplies each weight by.
graph::Value dropout_factors(const Heads& heads);

}  // namespace lockstep::ops
