#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

#include "collectives/job.h"
#include "collectives/native/calls.h"
#include "pjrt/rehearsal.h"
#include "python/bindings.h"
#include "runtime/diagnosis/metrics.h"
#include "runtime/pretence.h"
#include "runtime/process.h"

namespace lockstep::python {
namespace {

namespace py = pybind11;
using runtime::Device;

std::optional<runtime::Pretence> to_pretence(const py::object& given) {
  if (given.is_none()) return std::nullopt;
  return {{given.attr("platform").cast<std::string>(),
           given.attr("device_attributes").cast<std::map<std::string, std::string>>(),
           given.attr("device_count").cast<int>()}};
}

void start_with(const py::object& chosen) {
  const runtime::Settings settings{
      .plugin_path = chosen.attr("plugin_path").cast<std::string>(),
      .client_options = chosen.attr("client_options").cast<pjrt::Options>(),
      .compiler_options = chosen.attr("compiler_options").cast<pjrt::Options>(),
      .store = to_store(chosen.attr("store")),
      .disk_cache = {chosen.attr("cache_folder").cast<std::string>(),
                     chosen.attr("cache_is_read_only").cast<bool>()},
      .use_kernels = chosen.attr("use_kernels").cast<bool>(),
      .compiling = chosen.attr("compiling").cast<runtime::Compiling>(),
      // Replicas would change tiers at different steps, and so would a run that was resumed.
      .needs_steady_bits =
          [has_peers = chosen.attr("has_peers").cast<bool>()] {
            return has_peers || collectives::has_joined_peers() ||
                   at::globalContext().deterministicAlgorithms();
          },
      .is_deterministic = [] { return at::globalContext().deterministicAlgorithms(); },
      .has_spare_thread = [] { return at::get_num_threads() > 1; },
      .pretence = to_pretence(chosen.attr("pretence")),
      .partitions = chosen.attr("partitions").cast<bool>()};
  const py::gil_scoped_release no_gil;
  runtime::start(settings);
}

void configure(const py::function& start_as_configured) {
  runtime::set_wiring({
      .start_as_configured =
          [start_as_configured] {
            const py::gil_scoped_acquire gil;
            start_as_configured();
          },
      .check_interrupt = check_interrupt,
      .on_effects_failure = collectives::fail_job,
  });
}

// Before the runtime has started there is nothing to cut or wait for.
template <auto method>
void if_running() {
  if (Device* device = runtime::running_device()) (device->*method)();
}

void wait_for_devices(const std::vector<int>& indices) {
  for (const int index : indices) {
    if (Device* device = runtime::running_device(index)) device->wait_until_idle();
  }
}

int64_t sync() {
  if (Device* device = runtime::running_device()) return device->sync();
  runtime::metrics::count("MarkStep");
  return 0;
}

// Exit must not wait for a compile, and static destructors would pull LLVM from under one. A
// handler that is registered once Python has finished runs before them.
void leave_compiles_behind() {
  const auto leave = [](int status, void* /*argument*/) {
    if (!runtime::Compiler::is_any_busy()) return;
    std::fflush(nullptr);
    _exit(status);
  };
  on_exit(leave, nullptr);
}

std::optional<std::array<int64_t, 3>> memory_stats(int index) {
  const runtime::Target& target = runtime::device(index).target();
  const std::optional<pjrt::MemoryStats> stats =
      target.platform.client().memory_stats(target.device);
  if (!stats) return std::nullopt;
  return std::array{stats->in_use, stats->peak, stats->limit};
}

}  // namespace

void bind_runtime(py::module_& module) {
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(std::move(error));
    } catch (const runtime::OutOfMemory& lack) {
      py::set_error(py::module_::import("torch").attr("OutOfMemoryError"), lack.what());
    }
  });
  py::enum_<runtime::Compiling>(module, "Compiling")
      .value("ALWAYS", runtime::Compiling::kAlways)
      .value("AUTO", runtime::Compiling::kWhenEarned)
      .value("NEVER", runtime::Compiling::kNever);
  module.def("configure", configure);
  module.def("rehearse_start", pjrt::rehearse_start);
  module.def("start_with", start_with);
  module.def("sync_waits", runtime::switches::sync_waits);
  module.def("start", [] { runtime::device(); }, WithoutGil());
  module.def("is_started", runtime::is_started);
  module.def("sync", sync, WithoutGil());
  module.def("end_backward", if_running<&Device::end_backward>, WithoutGil());
  module.def("end_step", if_running<&Device::end_step>, WithoutGil());
  module.def(
      "submit_effects",
      [] {
        collectives::native::start_posted();
        if_running<&Device::submit_effects>();
      },
      WithoutGil());
  module.def("wait_until_idle", if_running<&Device::wait_until_idle>, WithoutGil());
  module.def("wait_for_devices", wait_for_devices, WithoutGil());
  module.def("cancel", if_running<&Device::cancel>, WithoutGil());

  py::enum_<runtime::Mode>(module, "Mode")
      .value("LAZY", runtime::Mode::kLazy)
      .value("ONE_STEP", runtime::Mode::kOneStep)
      .value("EAGER", runtime::Mode::kEager)
      .value("WHOLE_GRAPH", runtime::Mode::kWholeGraph);
  module.def("mode", [] { return runtime::mode_of(runtime::current_index()).load(); });
  module.def("set_mode",
             [](runtime::Mode mode) { runtime::mode_of(runtime::current_index()) = mode; });

  module.def("device_count", runtime::device_count, WithoutGil());
  module.def("running_indices", [] {
    std::vector<int> indices;
    for (int index = 0; index < runtime::kMostDevices; ++index) {
      if (runtime::running_device(index) != nullptr) indices.push_back(index);
    }
    return indices;
  });
  module.def("current_index", [] { return runtime::current_index(); });
  module.def("set_current_index", [](int index) { runtime::current_index() = index; });
  module.def(
      "rank_of_device", [](int index) { return runtime::device(index).target().rank; },
      WithoutGil());
  module.def(
      "job_device_count", [] { return runtime::platform().device_ids().size(); }, WithoutGil());
  module.def("memory_stats", memory_stats, WithoutGil());

  module.def("bytes_held_at_launches", runtime::pretence::bytes_held_at_launches);
  module.def("held_bytes", runtime::usage::held);
  module.def("peak_bytes", runtime::usage::peak);
  module.def("reset_peak_bytes", runtime::usage::reset_peak);
  module.def(
      "device_kind",
      [](int index) {
        const runtime::Target& target = runtime::device(index).target();
        return target.platform.client().kind_of(target.device);
      },
      WithoutGil());

  module.def("leave_compiles_behind", [] { Py_AtExit(leave_compiles_behind); });
  // An exception in an atexit function leaves the exit status at 0.
  module.def("fail_at_exit", [] { Py_AtExit([] { _exit(1); }); });
}

}  // namespace lockstep::python
