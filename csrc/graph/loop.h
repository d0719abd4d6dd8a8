// Loops, whose programs do not grow with the number of passes.
#pragma once

#include <functional>

#include "graph/node.h"

namespace lockstep::graph {

// Takes the number of the pass, an i64, and what the last pass left. It may use any value from
// outside. It must record no check and no effect, and keep none of its own values.
using LoopBody = std::function<Values(const Value& index, const Values& carried)>;

Values loop(int64_t passes, const Values& initial, const LoopBody& body);
// The first carried value is a boolean, which ends the loop when it is false.
Values loop_while(int64_t most_passes, const Values& initial, const LoopBody& body);

// The `index`th stretch of `size` along `dim`, and `x` with `block` in its place.
Value block_of(const Value& x, int64_t dim, const Value& index, int64_t size);
Value with_block(const Value& x, int64_t dim, const Value& index, const Value& block);

}  // namespace lockstep::graph
