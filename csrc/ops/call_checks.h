// What every op call goes through, whether it is lowered or falls back.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <span>

namespace lockstep::ops {

// Visits each defined tensor among `arguments`, including those in lists.
template <class Visit>
void for_each_tensor(std::span<const c10::IValue> arguments, const Visit& visit) {
  const auto visit_one = [&](const c10::IValue& item) {
    if (item.isTensor() && item.toTensor().defined()) visit(item.toTensor());
  };
  for (const c10::IValue& argument : arguments) {
    if (!argument.isList()) {
      visit_one(argument);
      continue;
    }
    for (const c10::IValue& item : argument.toListRef()) visit_one(item);
  }
}

// Whether `x` is an ordinary xla tensor with elements. Subclasses, modes, functorch and
// forward-mode gradients have rules only for the ops that PyTorch decomposes a composite into.
bool is_plain(const at::Tensor& x);

bool is_written(const c10::Argument& argument);

// As on a GPU, only a CPU tensor that is a single number or an index may join xla tensors.
// Returns the index of their device.
int check_devices(const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments);

// Appends the op's name and its tensors' shapes, which eager's messages often lack.
void add_call_to_error(c10::Error& error, const c10::FunctionSchema& schema,
                       std::span<const c10::IValue> arguments);

}  // namespace lockstep::ops
