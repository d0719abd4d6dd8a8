// Lowers an op to a call of a host kernel from within a CPU program. Nothing is cut or copied.
#pragma once

#include "kernels/aten_call.h"
#include "kernels/vectorised.h"
#include "ops/lowering.h"

namespace lockstep::ops {

// If not, an op must be lowered to plain StableHLO or declined.
bool has_kernels();

// Whether those of kernels/vectorised.h take `x`, once it is widened.
bool suits_kernels(const Value& x);

// The permutation that moves dim 1 to the end.
Ints channels_last_order(int64_t rank);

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
