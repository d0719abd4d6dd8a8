#include <pybind11/stl.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "graph/builder.h"
#include "python/bindings.h"
#include "runtime/hook.h"
#include "tensor/allocation.h"
#include "tensor/export.h"
#include "tensor/generator.h"
#include "tensor/pinned.h"
#include "tensor/recomputation.h"
#include "tensor/values.h"

namespace lockstep::python {
namespace {

namespace py = pybind11;
using Tensors = std::vector<at::Tensor>;

void resize_storage(py::handle object, int64_t bytes) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(torch::isStorage(object.ptr()), "resize_storage takes a storage");
  const at::Storage storage = torch::createStorage(object.ptr());
  const py::gil_scoped_release no_gil;
  tensor::resize_storage(storage, bytes);
  // The caller wants the memory back, and pending ops that read it would keep it.
  if (bytes == 0) runtime::device().release_memory();
  END_HANDLE_TH_ERRORS_PYBIND
}

void put_barrier(const at::Tensor& tensor) { tensor::write(tensor, barrier(tensor::read(tensor))); }

std::pair<std::string, Tensors> export_stablehlo(const Tensors& inputs, const Tensors& outputs) {
  auto [text, captured] = tensor::export_stablehlo(inputs, outputs);
  return {std::move(text), std::move(captured)};
}

void run_stablehlo(const std::string& text, const Tensors& inputs, const Tensors& outputs) {
  tensor::run_stablehlo(text, inputs, outputs);
}

}  // namespace

void bind_tensors(py::module_& module) {
  module.def("default_generator",
             [](c10::DeviceIndex index) { return tensor::default_generator(index); });
  module.def("copy_after_latest_work", tensor::copy_after_latest_work, WithoutGil());
  module.def("resize_storage", resize_storage);
  // Unlike that, this never cuts.
  module.def(
      "free_storage_of",
      [](const at::Tensor& owner) { tensor::resize_storage(owner.storage(), 0); }, WithoutGil());
  module.def("put_barrier", put_barrier, WithoutGil());
  module.def("offer_pinned_memory", tensor::offer_pinned_memory);
  module.def("record_portably", [](bool is_on) { runtime::records_portably = is_on; });
  module.def("export_stablehlo", export_stablehlo, WithoutGil());
  module.def("run_stablehlo", run_stablehlo, WithoutGil());
}

}  // namespace lockstep::python
