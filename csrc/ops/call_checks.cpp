#include "ops/call_checks.h"

#include <ATen/TensorSubclassLikeUtils.h>

#include "tensor/values.h"

namespace lockstep::ops {
namespace {

bool may_stay_on_cpu(const c10::Argument& parameter, const c10::IValue& argument,
                     const at::Tensor& tensor) {
  if (!tensor.is_cpu() || is_written(parameter)) return false;
  return tensor.dim() == 0 || argument.isOptionalTensorList() || parameter.name() == "batch_sizes";
}

}  // namespace

bool is_plain(const at::Tensor& x) {
  return x.defined() && x.is_xla() && !x.is_nested() && !at::isTensorSubclassLike(x) &&
         !x._fw_grad(0).defined() && x.numel() > 0;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

int check_devices(const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments) {
  std::optional<c10::Device> device;
  for (size_t i = 0; !device && i < arguments.size(); ++i) {
    if (arguments[i].isDevice() && arguments[i].toDevice().is_xla())
      device = arguments[i].toDevice();
    for_each_tensor(arguments.subspan(i, 1), [&](const at::Tensor& tensor) {
      if (!device && tensor.is_xla()) device = tensor.device();
    });
  }
  if (!device || !device->has_index()) device = tensor::current_device();
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& parameter = schema.arguments()[i];
    for_each_tensor(arguments.subspan(i, 1), [&](const at::Tensor& tensor) {
      TORCH_CHECK(tensor.device() == *device || may_stay_on_cpu(parameter, arguments[i], tensor),
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  *device, " and ", tensor.device(), "! Move '", parameter.name(), "' with .to('",
                  *device, "').");
    });
  }
  return device->index();
}

void add_call_to_error(c10::Error& error, const c10::FunctionSchema& schema,
                       std::span<const c10::IValue> arguments) {
  constexpr int kShown = 8;
  std::string tensors;
  int count = 0;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    if (count < kShown) tensors += (count == 0 ? " of " : ", ") + tensor::describe(tensor);
    if (count++ == kShown) tensors += ", ...";
  });
  error.add_context("in " + schema.name() + tensors);
}

}  // namespace lockstep::ops
