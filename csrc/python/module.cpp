#include "python/bindings.h"

PYBIND11_MODULE(_lockstep, module) {
  lockstep::python::bind_runtime(module);
  lockstep::python::bind_diagnostics(module);
  lockstep::python::bind_optimizers(module);
  lockstep::python::bind_rules(module);
  lockstep::python::bind_distributed(module);
}
