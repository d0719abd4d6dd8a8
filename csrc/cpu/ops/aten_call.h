// Calls an ATen CPU op from inside a program. XLA's own CPU code for convolution and
// pooling takes up to 37 times as long.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/operator_name.h>

#include <span>

#include "cpu/kernels/call.h"

namespace lockstep::cpu {

inline constexpr const char* kAtenCall = "lockstep.aten_call";
// With one more result, a boolean that is false where the other would have thrown.
inline constexpr const char* kAtenAttempt = "lockstep.aten_attempt";

// The order of dims in an operand or result.
enum class Layout : uint8_t {
  kAbsent,
  kRowMajor,
  kChannelsLast,  // PyTorch's dim 1 comes last.
  kTransposed,    // The last two are swapped.
};

at::Tensor borrow(const kernels::Array& array, Layout layout = Layout::kRowMajor);

// The kernel's parameters. Tensors among `arguments` stand for its operands, in order, with their
// layouts in `operands`, unless that is kAbsent, for one with no elements. An op with `out`
// arguments writes straight into the results; leave those arguments off. `results` has an entry for
// each of the op's returns.
std::vector<int64_t> encode_aten_call(const c10::OperatorName& op,
                                      std::span<const c10::IValue> arguments,
                                      std::span<const Layout> operands,
                                      std::span<const Layout> results);

void aten_call(const kernels::Call& call);
void aten_attempt(const kernels::Call& call);

}  // namespace lockstep::cpu
