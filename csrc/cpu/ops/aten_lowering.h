// Lowers an op to a call of ATen's own kernel from within a program. Nothing is cut or copied.
#pragma once

#include "cpu/ops/aten_call.h"
#include "cpu/ops/registry.h"

namespace lockstep::cpu {

// The permutation that moves dim 1 to the end.
Ints channels_last_order(int64_t rank);
// From PyTorch's order of dims to a call's, and back.
Value to_layout(const Value& x, Layout layout);
Ints to_layout(graph::IntSpan dims, Layout layout);
Value from_layout(const Value& x, Layout layout);

// Any tensor can stand for an operand.
inline Tensor stand_in() { return Tensor(at::detail::empty_meta({}, at::kByte)); }

struct Formats {
  Layout images = Layout::kChannelsLast;
  // A weight and its gradient stay row-major, like the parameter that they belong to.
  size_t weight_argument = SIZE_MAX;
  size_t weight_output = SIZE_MAX;
  // Whether the call takes and gives f32 in place of 16-bit floats.
  bool is_wide = false;
};

// Runs `op` on the call's arguments, and writes the declared outputs. The kernel runs later, so
// whatever it would reject must have been declined.
void call_aten(const c10::OperatorName& op, Arguments arguments, Outputs& out,
               Formats formats = {});

}  // namespace lockstep::cpu
