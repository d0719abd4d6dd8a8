#include "tensor/loops.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "python/bindings.h"

namespace lockstep::python {

void bind_loops(pybind11::module_& module) {
  namespace py = pybind11;
  using namespace tensor;
  py::class_<Pass>(module, "Pass").def(py::init<Tensors, Tensors, Tensors, size_t, size_t>());
  py::class_<Scan>(module, "Scan").def("run", &Scan::run, WithoutGil());
  module.def("loop", loop, WithoutGil());
  module.def(
      "scan",
      [](const Tensors& carried, const Tensors& rows,
         const std::function<Pass(const Tensors&)>& record) {
        auto [results, backward, saved] = scan(carried, rows, record);
        return std::tuple(std::move(results), std::move(backward), std::move(saved));
      },
      WithoutGil());
  module.def("placeholder_like", placeholder_like, WithoutGil());
  module.def("is_placeholder", is_placeholder, WithoutGil());
}

}  // namespace lockstep::python
