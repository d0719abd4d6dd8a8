// The loops over all parameters that an optimizer's step would otherwise make in Python.
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include "python/bindings.h"
#include "runtime/process.h"
#include "tensor/allocation.h"
#include "tensor/values.h"

namespace lockstep::python {
namespace {

namespace py = pybind11;

// Null for anything but a Tensor or a Parameter of float32.
const at::Tensor* plain_float32(py::handle object) {
  if (!THPVariable_CheckExact(object.ptr())) return nullptr;
  const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
  return tensor.scalar_type() == at::kFloat ? &tensor : nullptr;
}

bool are_float32_on_one_device(const py::list& tensors) {
  std::optional<c10::Device> device;
  for (const py::handle object : tensors) {
    const at::Tensor* tensor = plain_float32(object);
    if (tensor == nullptr || !tensor->is_xla() ||
        tensor->device() != device.value_or(tensor->device()))
      return false;
    device = tensor->device();
  }
  return device.has_value();
}

// Changes nothing, and returns false, unless each count is one float32 on the CPU.
bool count_step(const py::list& counts) {
  std::vector<const at::Tensor*> tensors;
  for (const py::handle object : counts) {
    const at::Tensor* count = tensors.emplace_back(plain_float32(object));
    if (count == nullptr || !count->is_cpu() || count->dim() != 0 || !count->has_storage())
      return false;
  }
  for (const at::Tensor* count : tensors) ++*count->mutable_data_ptr<float>();
  return true;
}

// See Device::upload_if_zeros.
void upload_zeros(const std::vector<at::Tensor>& tensors) {
  for (const at::Tensor& each : tensors) {
    if (!each.is_xla() || each.key_set().has(c10::DispatchKey::Python)) continue;
    const graph::Value old = tensor::read(each);
    const graph::Value value = tensor::owner_of(each).upload_if_zeros(old);
    if (&value.result() != &old.result()) tensor::write(each, value);
  }
}

}  // namespace

void bind_optimizers(py::module_& module) {
  module.def("are_float32_on_one_device", are_float32_on_one_device);
  module.def("count_step", count_step);
  module.def("upload_zeros", upload_zeros, WithoutGil());
}

}  // namespace lockstep::python
