#include <c10/util/ThreadLocalDebugInfo.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include <future>
#include <map>

#include "collectives/journal.h"
#include "python/bindings.h"
#include "runtime/diagnosis/events.h"
#include "runtime/diagnosis/metrics.h"
#include "runtime/process.h"

namespace lockstep::python {
namespace {

namespace py = pybind11;
namespace events = runtime::events;
namespace spans = runtime::spans;

// The innermost frame whose file starts with none of `libraries`, or else the outermost.
std::pair<std::string, int> user_frame(const std::vector<std::string>& libraries) {
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    const auto code =
        py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw)));
    const char* name = PyUnicode_AsUTF8(reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename);
    if (name == nullptr) PyErr_Clear();
    const std::string_view file = name != nullptr ? name : "?";
    const py::object inner = std::exchange(
        frame,
        py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw))));
    if (!frame || std::ranges::none_of(libraries, [&](const std::string& folder) {
          return file.starts_with(folder);
        }))
      return {std::string(file), PyFrame_GetLineNumber(raw)};
  }
  return {};
}

void listen(const py::function& listener, const std::vector<std::string>& libraries) {
  events::set_listener([listener, libraries](const events::Event& event) {
    if (Py_IsInitialized() == 0) return;
    const py::gil_scoped_acquire gil;
    const auto [file, line] = user_frame(libraries);
    listener(event, file, line);
  });
  collectives::journal::set_line_finder([libraries] {
    const py::gil_scoped_acquire gil;
    const auto [file, line] = user_frame(libraries);
    return file.empty() ? file : file + ":" + std::to_string(line);
  });
}

// The profiler files an event under the thread that reports it, so each track gets its own.
void hand_spans_to_profiler() {
  std::map<std::pair<int, spans::Track>, std::vector<spans::Span>> tracks;
  for (spans::Span& span : spans::stop())
    tracks[{span.device, span.track}].push_back(std::move(span));
  const auto offset =
      std::chrono::system_clock::now().time_since_epoch() - spans::Clock::now().time_since_epoch();
  const auto microseconds = [&](spans::Clock::time_point time) {
    return std::chrono::duration_cast<std::chrono::microseconds>(time.time_since_epoch() + offset)
        .count();
  };
  // The other kinds, and one that listens to all threads, take no such events.
  if (torch::profiler::impl::profilerType() != torch::profiler::impl::ActiveProfilerType::KINETO)
    return;
  const auto profiler = c10::ThreadLocalDebugInfo::current();
  for (const auto& track : tracks) {
    std::async(std::launch::async, [&] {
      const c10::DebugInfoGuard guard(profiler);
      for (const spans::Span& span : track.second) {
        torch::autograd::profiler::reportBackendEventToActiveKinetoProfiler(
            microseconds(span.start), microseconds(span.end), -1, at::RecordScope::USER_SCOPE,
            span.name, "xla");
      }
    }).get();
  }
}

// `sync` returns before its compile has been counted, and scripts look straight after it.
void wait_for_compiles() {
  const py::gil_scoped_release no_gil;
  if (const runtime::Device* device = runtime::running_device())
    device->compiler().wait_for_foreground(check_interrupt);
}

template <auto function>
auto after_compiles() {
  wait_for_compiles();
  return function();
}

py::object metric_data(std::string_view name) {
  wait_for_compiles();
  const std::optional<runtime::metrics::Metric> metric = runtime::metrics::metric(name);
  if (!metric) return py::none();
  return py::make_tuple(metric->count, metric->total, py::tuple(py::cast(metric->samples)));
}

}  // namespace

void bind_diagnostics(py::module_& module) {
  module.def("counters", after_compiles<runtime::metrics::counters>);
  module.def("metric_names", after_compiles<runtime::metrics::metric_names>);
  module.def("metric_data", metric_data);
  module.def("clear_counters", after_compiles<runtime::metrics::clear_counters>);
  module.def("clear_metrics", after_compiles<runtime::metrics::clear_metrics>);

  py::enum_<events::Kind>(module, "EventKind")
      .value("CUT", events::Kind::kCut)
      .value("FALLBACK", events::Kind::kFallback)
      .value("UPLOAD", events::Kind::kUpload)
      .value("DOWNLOAD", events::Kind::kDownload)
      .value("OP", events::Kind::kOp)
      .value("COLLECTIVE", events::Kind::kCollective);
  py::class_<events::Event>(module, "Event")
      .def_readonly("kind", &events::Event::kind)
      .def_readonly("detail", &events::Event::detail)
      .def_readonly("warning", &events::Event::warning)
      .def_readonly("program", &events::Event::program)
      .def_readonly("ops", &events::Event::ops)
      .def_readonly("is_new", &events::Event::is_new)
      .def_readonly("step", &events::Event::step)
      .def_readonly("birth", &events::Event::birth)
      .def_readonly("bytes", &events::Event::bytes);
  module.attr("READ") = events::kRead;
  module.def("listen", listen);
  module.def("add_explainers", [](int count) { events::explaining += count; });
  module.def(
      "describe_difference",
      [](int64_t program) { return runtime::device().compiler().describe_difference(program); },
      WithoutGil());
  module.def(
      "stablehlo", [](int64_t program) { return runtime::device().compiler().stablehlo(program); },
      WithoutGil());

  module.def("keep_spans", spans::start);
  module.def("hand_spans_to_profiler", hand_spans_to_profiler, WithoutGil());
  module.def("set_board", [](const py::buffer& board) {
    // The view is never released, so that the memory stays.
    const auto* view = new py::buffer_info(board.request(true));
    collectives::journal::set_board(
        {static_cast<char*>(view->ptr), static_cast<size_t>(view->size)});
  });
}

}  // namespace lockstep::python
