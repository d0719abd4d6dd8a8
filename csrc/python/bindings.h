// The parts of the `_C` module.
#pragma once

#include <pybind11/pybind11.h>

#include "pjrt/key_value.h"

namespace lockstep::python {

// For a function that may wait or compile.
using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

// Lets Ctrl-C end a wait, by throwing what Python's signal handler raised.
inline void check_interrupt() {
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

// Takes a c10d store or None. The result may be called on any thread.
pjrt::KeyValueStore to_store(const pybind11::object& store);

void bind_runtime(pybind11::module_& module);
void bind_diagnostics(pybind11::module_& module);
void bind_optimizers(pybind11::module_& module);
void bind_tensors(pybind11::module_& module);
void bind_sharding(pybind11::module_& module);
void bind_loops(pybind11::module_& module);
void bind_rules(pybind11::module_& module);
void bind_distributed(pybind11::module_& module);

}  // namespace lockstep::python
