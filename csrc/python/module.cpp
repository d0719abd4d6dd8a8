// The only file that names a platform.

#include "cpu/memory.h"
#include "cpu/ops/registry.h"
#include "cuda/platform.h"
#include "python/bindings.h"
#include "tpu/platform.h"

PYBIND11_MODULE(_C, module) {
  using namespace lockstep;
  python::bind_runtime(module);
  python::bind_tensors(module);
  python::bind_diagnostics(module);
  python::bind_optimizers(module);
  python::bind_sharding(module);
  python::bind_loops(module);
  python::bind_rules(module);
  python::bind_distributed(module);

  runtime::register_platform("cpu", cpu::make_platform);
  runtime::register_platform("cuda", cuda::make_platform);
  runtime::register_platform("tpu", tpu::make_platform);
  module.def("keep_freed_memory", cpu::keep_freed_memory);
}
