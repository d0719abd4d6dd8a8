#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/utils/pybind.h>

#include "collectives/c10d/backend.h"
#include "collectives/c10d/gloo_wire.h"
#include "collectives/job.h"
#include "collectives/request.h"
#include "collectives/side_calls.h"
#include "python/bindings.h"
#include "transport/descriptor.h"

namespace lockstep::python {
namespace {

namespace py = pybind11;

void join(std::string job, int rank, int world_size, int first_local_rank, int local_size,
          std::vector<int> host_starts, std::vector<std::string> host_names,
          const std::vector<c10::intrusive_ptr<c10d::Backend>>& gloos) {
  transport::Wires wires;
  if (!gloos.empty())
    wires = {collectives::make_gloo_wire(gloos.at(0)), collectives::make_gloo_wire(gloos.at(1))};
  collectives::join({std::move(job), rank, world_size, first_local_rank, local_size,
                     std::move(host_starts), std::move(host_names)},
                    std::move(wires), check_interrupt);
}

py::list rendezvous(const std::string& tag, const std::string& payload, transport::Ranks members) {
  HANDLE_TH_ERRORS
  std::vector<std::string> payloads;
  {
    const py::gil_scoped_release no_gil;
    payloads = collectives::Request(std::move(members), collectives::default_timeout())
                   .rendezvous(tag, payload);
  }
  py::list results;
  for (const std::string& received : payloads) results.append(py::bytes(received));
  return results;
  END_HANDLE_TH_ERRORS_PYBIND
}

}  // namespace

pjrt::KeyValueStore to_store(const py::object& given) {
  if (given.is_none()) return {};
  const auto store = given.cast<c10::intrusive_ptr<c10d::Store>>();
  return {
      .try_get =
          [store](const std::string& key) {
            return store->check({key}) ? std::optional(store->get_to_str(key)) : std::nullopt;
          },
      .put = [store](const std::string& key, const std::string& value) { store->set(key, value); }};
}

void bind_distributed(py::module_& module) {
  module.def("join_devices", [](const py::object& store) {
    const auto given = store.is_none() ? std::nullopt : std::optional(to_store(store));
    const py::gil_scoped_release no_gil;
    collectives::join_devices(given);
  });
  module.def("part_devices", collectives::part_devices, WithoutGil());
  module.def("join", join, WithoutGil());
  module.def("fail_job", collectives::fail_job, WithoutGil());
  module.def("finish_side_calls", collectives::finish_side_calls, WithoutGil());
  module.def("leave_job", collectives::leave_job, WithoutGil());
  module.def("default_timeout", collectives::default_timeout);
  module.def("set_default_timeout", collectives::set_default_timeout);
  module.def("shared_file", [] { return collectives::job_transport().shared_file(); });
  module.def("create_memory",
             [](size_t bytes) { return transport::create_memory(bytes).release(); });
  module.def("rendezvous", rendezvous);
  module.def("name_ranks", transport::name_ranks);
  module.def("passes_on_failure", transport::passes_on_failure);
  module.def("make_backend", collectives::make_backend);
}

}  // namespace lockstep::python
