// The loops over all parameters that an optimizer's step would otherwise make in Python.
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include "ops/call_checks.h"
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

// Nothing unless `gradient` is the sparse one of an embedding.
std::optional<graph::SparseRows> find_sparse_rows(const at::Tensor& gradient) {
  if (gradient.dim() != 2 || !ops::is_plain(gradient) || gradient.is_neg()) return std::nullopt;
  return tensor::owner_of(gradient).inspect([&] {
    const graph::SparseRows* sparse =
        tensor::storage_of(gradient)->sparse_rows(tensor::view_of(gradient));
    return sparse != nullptr ? std::optional(*sparse) : std::nullopt;
  });
}

bool is_any_sparse(const std::vector<at::Tensor>& gradients) {
  return std::ranges::any_of(
      gradients, [](const at::Tensor& each) { return find_sparse_rows(each).has_value(); });
}

std::optional<std::pair<at::Tensor, at::Tensor>> indices_and_rows(const at::Tensor& gradient) {
  const std::optional<graph::SparseRows> sparse = find_sparse_rows(gradient);
  if (!sparse || !sparse->rows) return std::nullopt;
  const runtime::DeviceScope scope(gradient.get_device());
  return std::pair(tensor::holding(sparse->indices), tensor::holding(sparse->rows));
}

}  // namespace

void bind_optimizers(py::module_& module) {
  module.def("are_float32_on_one_device", are_float32_on_one_device);
  module.def("count_step", count_step);
  module.def("is_any_sparse", is_any_sparse);
  module.def("indices_and_rows", indices_and_rows, WithoutGil());
  module.def("upload_zeros", upload_zeros, WithoutGil());
}

}  // namespace lockstep::python
