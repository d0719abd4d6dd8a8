// Runs an op that has no lowering on the CPU. That is right, but cuts the graph and waits.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace lockstep::ops {

// Counts the op as `aten::name`, and warns or raises as LOCKSTEP_FALLBACK says. A lowering that has
// declined gives its reason.
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack,
                const char* reason = nullptr);

}  // namespace lockstep::ops
