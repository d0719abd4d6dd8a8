// Ops on the gradients of `sparse=True` embeddings that take the time of their rows, and not of
// their tables.
#pragma once

#include "graph/node.h"

namespace lockstep::ops {

// Their sum or difference, if `b` is such a gradient. Otherwise empty.
graph::Value with_sparse_rows(const graph::Value& a, const graph::Value& b, bool subtracts);

}  // namespace lockstep::ops
