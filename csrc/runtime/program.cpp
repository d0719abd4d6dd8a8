#include "runtime/program.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "graph/donation.h"
#include "graph/layout.h"
#include "graph/overlap.h"
#include "graph/precision.h"
#include "graph/stablehlo.h"
#include "runtime/cpu_tuning.h"
#include "runtime/memory.h"
#include "runtime/metrics.h"
#include "runtime/scalars.h"
#include "runtime/spans.h"

namespace lockstep::runtime {
namespace {

pjrt::Options compiler_options(const Platform& platform) {
  pjrt::Options options = platform.compiler_options;
  // Excess precision would make bf16 results depend on what XLA fuses.
  options.emplace("xla_allow_excess_precision", false);
  if (platform.is_host) options.merge(cpu_compiler_options());
  return options;
}

void dump_if_asked(const std::string& name, const std::string& text) {
  const char* folder = std::getenv("LOCKSTEP_DUMP_DIR");
  if (folder == nullptr) return;
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  const auto path =
      std::filesystem::path(folder) / (std::to_string(getpid()) + "_" + name + ".mlir");
  if (!(std::ofstream(path) << text)) {
    std::fprintf(stderr, "torch_xla: LOCKSTEP_DUMP_DIR: cannot write %s\n", path.c_str());
  }
}

std::exception_ptr cause_of(const std::exception& error, const std::string& program) {
  if (std::exception_ptr verdict = take_guard_verdict()) return verdict;
  const std::string message = program + " failed: " + error.what();
  const auto* reported = dynamic_cast<const pjrt::Error*>(&error);
  if (reported != nullptr && reported->code() == PJRT_Error_Code_RESOURCE_EXHAUSTED)
    return std::make_exception_ptr(OutOfMemory(message));
  return std::make_exception_ptr(std::runtime_error(message));
}

// A program that needs much memory is compiled a second time, in case another order halves that.
pjrt::Executable compile_text(const Platform& platform, const std::string& text,
                              std::span<const int> replicas) {
  constexpr int64_t kMuch = int64_t{256} << 20;
  const metrics::Timer timer("CompileTime");
  pjrt::Options options = compiler_options(platform);
  pjrt::Executable usual = platform.client->compile(text, replicas, options);
  if (!platform.is_host || usual.needed_bytes() < kMuch) return usual;
  options.merge(lean_cpu_compiler_options());
  pjrt::Executable lean = platform.client->compile(text, replicas, options);
  return std::move(2 * lean.needed_bytes() < usual.needed_bytes() ? lean : usual);
}

pjrt::Executable load_or_compile(const Platform& platform, const std::string& text,
                                 std::span<const int> replicas) {
  const DiskCache& cache = platform.disk_cache;
  if (!cache.folder.empty()) {
    try {
      if (const std::optional<std::string> stored = cache.find(text)) {
        pjrt::Executable executable = platform.client->load(*stored);
        metrics::count("PersistentCacheHit");
        return executable;
      }
    } catch (const pjrt::Error& error) {
      cache.warn(std::string("has an entry that the plugin refuses: ") + error.what());
    }
    metrics::count("PersistentCacheMiss");
  }
  pjrt::Executable executable = compile_text(platform, text, replicas);
  try {
    if (!cache.folder.empty() && !cache.is_read_only) cache.insert(text, executable.serialize());
  } catch (const pjrt::Error& error) {
    cache.warn(std::string("cannot keep a program: ") + error.what());
  }
  return executable;
}

// The devices to compile for. A program that any of several local ones may run names none.
std::vector<int> replicas_of(const Platform& platform, const graph::Function& function) {
  std::vector<int> ids;
  if (const auto calls = find_collectives(function); !calls.empty()) {
    const graph::Collective first = graph::Collective::of(*calls.front());
    for (const int64_t rank : first.members) ids.push_back(platform.device_ids.at(rank));
  } else if (const auto local = platform.client->addressable_devices(); local.size() == 1) {
    ids.push_back(platform.client->id_of(local.front()));
  }
  return ids;
}

// All that the members of a collective must agree on.
std::string signature(const graph::Node& node) {
  const graph::Collective call = graph::Collective::of(node);
  return call.description + std::to_string(static_cast<int>(call.kind)) +
         graph::join(call.members, ",") + ";" + graph::join(call.pairs, ",") +
         node.operands.front().shape().text();
}

graph::Function lower(graph::Function function, const Platform& platform) {
  if (const auto calls = find_collectives(function); !calls.empty()) {
    function = order_by_data(lower_index_checks(function, graph::Collective::of(*calls.front())));
  } else {
    function = lower_index_checks(mark_overlaps(function));
  }
  function = sink_transposes(bind_scalars(function, platform.has_kernels));
  function = platform.has_kernels ? call_kernels(function) : narrow_products(function);
  return platform.is_host ? tune_for_cpu(function) : function;
}

std::string text_of(const graph::Function& function, const Platform& platform) {
  const std::vector<int> replicas = replicas_of(platform, function);
  const graph::Function lowered = lower(function, platform);
  return "// devices: " + graph::join(graph::Ints(replicas.begin(), replicas.end()), " ") + "\n" +
         to_stablehlo(lowered, pair_donations(lowered), "program");
}

}  // namespace

Launch Launch::of(graph::Trace& trace) {
  Launch launch{std::move(trace.arguments), std::move(trace.scalars)};
  launch.outputs.resize(trace.outputs.size());
  for (auto& output : launch.outputs) output = std::make_shared<Array>();
  return launch;
}

std::string Program::stablehlo(const Platform& platform) const {
  return text_of(graph::decode(key_), platform);
}

void Program::compile(const Platform& platform) noexcept {
  const spans::Scope span(spans::Track::kCompiler, 0, "xla::compile", name());
  try {
    graph::Function function = graph::decode(key_);
    has_effects_ = !function.effects.empty();
    for (const graph::Value& parameter : function.parameters) {
      parameter_shapes_.push_back(parameter.shape());
    }
    for (const graph::Node* check : find_index_checks(function)) {
      checks_.push_back({check->name, check->attributes});
    }
    const std::hash<std::string> hash;
    std::string signatures;
    for (const graph::Node* call : find_collectives(function)) {
      signatures += signature(*call);
      if (!first_call_) first_call_ = {graph::Collective::of(*call), hash(signatures), 0};
    }
    const std::vector<int> replicas = replicas_of(platform, function);
    const std::string text = text_of(function, platform);
    function = {};
    if (first_call_) first_call_->program_fingerprint = hash(signatures + text);
    dump_if_asked(name(), text);
    executable_.emplace(load_or_compile(platform, text, replicas));
    needed_bytes_ = executable_->needed_bytes();
  } catch (const std::exception& error) {
    compile_error_ = error.what();
  }
}

bool Program::can_run(const Launch& launch) const {
  return executable_ && std::ranges::none_of(launch.arguments, [](const auto& argument) {
           return array(argument).failure != nullptr;
         });
}

Outcome Program::run(const Target& target, const Launch& launch) const noexcept {
  try {
    if (!executable_) throw std::runtime_error("it did not compile: " + compile_error_);
    return execute(target, launch);
  } catch (const std::exception& error) {
    return fail(launch, cause_of(error, name()));
  }
}

Outcome Program::fail(const Launch& launch, std::exception_ptr error) const {
  const auto failure = std::make_shared<Failure>(std::move(error));
  return {failure, fail_all(launch, failure).effects_failure};
}

Outcome Program::execute(const Target& target, const Launch& launch) const {
  const metrics::Timer timer("ExecuteTime");
  const spans::Scope span(spans::Track::kDevice, target.index, "xla::run", name());
  std::vector<pjrt::Buffer> temporaries;
  std::vector<PJRT_Buffer*> arguments;
  bool spoilt = false;
  for (size_t i = 0; i < launch.arguments.size(); ++i) {
    const Array& argument = array(launch.arguments[i]);
    if (!argument.failure) {
      arguments.push_back(argument.buffer.get());
      continue;
    }
    // Peers must never be sent numbers that were computed from a stand-in.
    if (has_effects_) return fail_all(launch, argument.failure);
    spoilt = true;
    const std::vector<std::byte> stand_in(parameter_shapes_[i].bytes());
    arguments.push_back(
        temporaries.emplace_back(target.upload(parameter_shapes_[i], stand_in.data())).get());
  }
  std::vector<uint64_t> scalars = launch.scalars;
  if (first_call_) scalars.push_back(1);  // For order_by_data.
  if (!scalars.empty()) {
    const graph::Shape shape = packed_scalars_shape(scalars.size());
    arguments.push_back(temporaries.emplace_back(target.upload(shape, scalars.data())).get());
  }

  std::vector<pjrt::Buffer> results = executable_->run(target.device, arguments);
  // A guard that stopped nothing, for want of peers, found no more than the checks below will.
  if (has_effects_) take_guard_verdict();
  for (size_t i = 0; i < launch.outputs.size(); ++i) {
    array(launch.outputs[i]).buffer = std::move(results[i]);
  }

  std::vector<std::shared_ptr<Failure>> bad_checks(checks_.size());
  if (!checks_.empty()) {
    const HostContents contents(results[launch.outputs.size()],
                                {graph::DType::kI64, {2 * std::ssize(checks_)}});
    const auto* extremes = reinterpret_cast<const int64_t*>(contents.data());
    for (size_t i = 0; i < checks_.size(); ++i) {
      if (const auto error = checks_[i].verdict(extremes[2 * i], extremes[(2 * i) + 1])) {
        bad_checks[i] = std::make_shared<Failure>(error);
        spoilt = true;
      }
    }
  }
  return spoilt ? spoil_dependents(launch, std::move(bad_checks)) : Outcome{};
}

Outcome Program::fail_all(const Launch& launch, const std::shared_ptr<Failure>& failure) const {
  for (const auto& output : launch.outputs) array(output).failure = failure;
  return {.effects_failure = has_effects_ ? failure : nullptr};
}

Outcome Program::spoil_dependents(const Launch& launch,
                                  std::vector<std::shared_ptr<Failure>> bad_checks) const {
  const graph::Function function = graph::decode(key_);
  std::vector<const graph::Node*> sources;
  std::vector<std::shared_ptr<Failure>> failures;
  for (size_t i = 0; i < launch.arguments.size(); ++i) {
    if (const auto& failure = array(launch.arguments[i]).failure) {
      sources.push_back(&function.parameters[i].node());
      failures.push_back(failure);
    }
  }
  Outcome outcome;
  const std::vector<const graph::Node*> checks = find_index_checks(function);
  for (size_t i = 0; i < checks.size(); ++i) {
    if (!bad_checks[i]) continue;
    // An index that was itself computed from spoilt values is no error of its own.
    const graph::Function up_to_check{.outputs = checks[i]->operands};
    if (find_dependents(up_to_check, sources).front() >= 0) continue;
    if (!outcome.failure) outcome.failure = bad_checks[i];
    sources.push_back(checks[i]);
    failures.push_back(std::move(bad_checks[i]));
  }
  const graph::Ints dependents = find_dependents(function, sources);
  for (size_t i = 0; i < dependents.size(); ++i) {
    if (dependents[i] < 0) continue;
    (i < launch.outputs.size() ? array(launch.outputs[i]).failure : outcome.effects_failure) =
        failures[dependents[i]];
  }
  return outcome;
}

}  // namespace lockstep::runtime
