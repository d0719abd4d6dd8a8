// Remembers the nodes that a slow lowering records, such as a rule in Python, and records them
// again without it when a later call is like that one.
#pragma once

#include "ops/lowering.h"

namespace lockstep::ops {

// What it returns may depend on the arguments' layouts and on all but their tensors' contents. It
// may also read those, draw random numbers or upload arrays, and is then called every time.
using TensorLowering = std::function<std::vector<optional<Tensor>>(Arguments)>;

// `schema` must never be freed.
Body with_recipes(const c10::FunctionSchema& schema, TensorLowering lowering);

}  // namespace lockstep::ops
