// Lowers an op to a call of its ATen kernel from within a CPU program. Nothing is cut or copied.
#pragma once

#include "kernels/aten_call.h"
#include "ops/lowering.h"

namespace lockstep::ops {

struct Formats {
  kernels::Layout images = kernels::Layout::kChannelsLast;
  // A weight and its gradient stay row-major, like the parameter that they belong to.
  size_t weight_argument = SIZE_MAX;
  size_t weight_output = SIZE_MAX;
};

// Runs `op` on the call's arguments, and writes the declared outputs.
void call_aten(const c10::OperatorName& op, Arguments arguments, Outputs& out,
               Formats formats = {});

// The kernel runs later, so whatever it would reject must be declined now.
void require_one_float_dtype(std::initializer_list<const Tensor*> tensors);

}  // namespace lockstep::ops
