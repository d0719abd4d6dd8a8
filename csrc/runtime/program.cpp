#include "runtime/program.h"

#include <algorithm>
#include <list>

#include "graph/passes/index_checks.h"
#include "runtime/diagnosis/metrics.h"
#include "runtime/diagnosis/spans.h"

namespace lockstep::runtime {
namespace {

std::exception_ptr cause_of(const std::exception& error, const std::string& program) {
  if (const auto* stopped = dynamic_cast<const StoppedByCheck*>(&error)) return stopped->verdict;
  const std::string message = program + " failed: " + error.what();
  const auto* reported = dynamic_cast<const pjrt::Error*>(&error);
  if (reported != nullptr && reported->code() == PJRT_Error_Code_RESOURCE_EXHAUSTED)
    return std::make_exception_ptr(OutOfMemory(message));
  return std::make_exception_ptr(std::runtime_error(message));
}

// All that the members of a collective must agree on.
std::string signature(const graph::Node& node) {
  const auto call = node.as<graph::op::Collective>();
  return call.description + std::to_string(static_cast<int>(call.kind)) +
         graph::join(call.members, ",") + ";" + graph::join(call.pairs, ",") +
         node.operands.front().shape().text();
}

}  // namespace

Launch Launch::of(graph::Trace& trace) {
  Launch launch{std::move(trace.arguments), std::move(trace.scalars)};
  launch.outputs.resize(trace.outputs.size());
  for (auto& output : launch.outputs) output = std::make_shared<Array>();
  return launch;
}

void Program::prepare(const Platform& platform) noexcept {
  const spans::Scope span(spans::Track::kCompiler, 0, "xla::compile", name());
  try {
    graph::Function function = graph::decode(key_);
    has_effects_ = !function.effects.empty();
    for (const graph::Value& parameter : function.parameters) {
      parameter_shapes_.push_back(parameter.shape());
    }
    for (const graph::Node* check : find_checks(function)) {
      checks_.push_back(check->as<graph::op::Check>());
    }
    const std::hash<std::string> hash;
    std::string signatures;
    for (const graph::Node* call : find_collectives(function)) {
      signatures += signature(*call);
      if (!first_call_) first_call_ = {call->as<graph::op::Collective>(), hash(signatures), 0};
    }
    executable_ = platform.prepare(std::move(function), name());
    if (first_call_)
      first_call_->program_fingerprint =
          hash(signatures + std::to_string(executable_->fingerprint()));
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
  std::list<pjrt::Buffer> stand_ins;
  std::vector<const pjrt::Buffer*> arguments;
  arguments.reserve(launch.arguments.size());
  bool poisoned = false;
  for (size_t i = 0; i < launch.arguments.size(); ++i) {
    const Array& argument = array(launch.arguments[i]);
    if (!argument.failure) {
      arguments.push_back(&argument.buffer);
      continue;
    }
    // Peers must never be sent numbers that were computed from a stand-in.
    if (has_effects_) return fail_all(launch, argument.failure);
    poisoned = true;
    const std::vector<std::byte> zeros(parameter_shapes_[i].bytes());
    arguments.push_back(&stand_ins.emplace_back(target.upload(parameter_shapes_[i], zeros.data())));
  }

  auto [outputs, extremes] = executable_->run(target, arguments, launch.scalars);
  for (size_t i = 0; i < launch.outputs.size(); ++i) {
    array(launch.outputs[i]).buffer = std::move(outputs[i]);
  }
  std::vector<std::shared_ptr<Failure>> bad_checks(checks_.size());
  for (size_t i = 0; i < checks_.size(); ++i) {
    if (const auto error = verdict_of(checks_[i], extremes[2 * i], extremes[(2 * i) + 1])) {
      bad_checks[i] = std::make_shared<Failure>(error);
      poisoned = true;
    }
  }
  return poisoned ? poison_dependents(launch, std::move(bad_checks)) : Outcome{};
}

Outcome Program::fail_all(const Launch& launch, const std::shared_ptr<Failure>& failure) const {
  for (const auto& output : launch.outputs) array(output).failure = failure;
  return {.effects_failure = has_effects_ ? failure : nullptr};
}

Outcome Program::poison_dependents(const Launch& launch,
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
  const std::vector<const graph::Node*> checks = find_checks(function);
  for (size_t i = 0; i < checks.size(); ++i) {
    if (!bad_checks[i]) continue;
    // An index that was itself computed from poisoned values is no error of its own.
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
