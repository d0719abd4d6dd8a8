// The operands of fused attention and of its gradient.
#pragma once

#include "graph/node.h"

namespace lockstep::ops {

struct Heads {
  // Widened, as [batch, head, position, feature].
  graph::Value q, k, v;
  // Empty, or to be broadcast and added to the scores.
  graph::Value mask;
  graph::Value scale;
  bool is_causal;
  // Whether the query lies in memory as [batch, position, head, feature].
  bool heads_are_inner;
};

}  // namespace lockstep::ops
