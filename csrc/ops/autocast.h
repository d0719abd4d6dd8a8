#pragma once

namespace lockstep::ops {

// Other libraries' ops that have an autocast rule for CUDA run in float32 from now on. It is quick
// unless an op has been defined since the last call. The caller holds the GIL.
void adopt_autocast_ops();

}  // namespace lockstep::ops
