#include "runtime/program.h"

#include <algorithm>
#include <list>

#include "graph/passes/index_checks.h"
#include "runtime/diagnosis/metrics.h"
#include "runtime/diagnosis/spans.h"

namespace lockstep::runtime {
namespace {

std::exception_ptr cause_of(const std::exception& error, const std::string& program,
                            bool has_effects) {
  if (const auto* stopped = dynamic_cast<const StoppedByCheck*>(&error)) return stopped->verdict;
  const std::string message = program + " failed: " + error.what();
  const auto* reported = dynamic_cast<const pjrt::Error*>(&error);
  if (const auto* lack = dynamic_cast<const OutOfMemory*>(&error))
    return std::make_exception_ptr(*lack);
  if (reported != nullptr && reported->code() == PJRT_Error_Code_RESOURCE_EXHAUSTED)
    return std::make_exception_ptr(OutOfMemory(message));
  constexpr const char* kWhatIsLeft =
      "\nThe xla tensors that this step or a later one wrote are lost, which includes the weights "
      "and the optimizer's state if it updated them. All other tensors can still be read and "
      "saved, such as a copy of the weights that was made before an earlier sync().";
  return std::make_exception_ptr(std::runtime_error(message + (has_effects ? kWhatIsLeft : "")));
}

// All that the members of a collective must agree on.
std::string signature(const graph::Node& node) {
  const auto call = node.as<graph::op::Collective>();
  return call.description + std::to_string(static_cast<int>(call.kind)) +
         graph::join(call.members, ",") + ";" + graph::join(call.pairs, ",") +
         node.operands.front().shape().text();
}

std::shared_ptr<Failure> failure_among(const Launch& launch) {
  for (const auto& argument : launch.arguments) {
    if (std::shared_ptr<Failure> failure = array(argument).failure) return failure;
  }
  return nullptr;
}

// A run that was queued behind another is timed from the end of that one.
void note_time(const Program& program, int device, spans::Clock::time_point start) {
  thread_local spans::Clock::time_point last_end;
  start = std::max(start, last_end);
  last_end = spans::Clock::now();
  metrics::sample("ExecuteTime",
                  std::chrono::duration<double, std::nano>(last_end - start).count());
  if (spans::are_kept())
    spans::add({spans::Track::kDevice, device, "xla::run " + program.name(), start, last_end});
}

}  // namespace

Launch Launch::of(graph::Trace& trace, Tier tier) {
  Launch launch{tier, std::move(trace.arguments), std::move(trace.scalars)};
  launch.outputs.resize(trace.outputs.size());
  for (auto& output : launch.outputs) output = std::make_shared<Array>();
  return launch;
}

void Program::prepare_evaluator(const Platform& platform, std::span<const uint64_t> births) {
  evaluator_ = platform.evaluator(key_, births);
}

void Program::compile(const Platform& platform) noexcept {
  const spans::Scope span(spans::Track::kCompiler, 0, "xla::compile", name());
  try {
    graph::Function function = graph::decode(key_);
    const std::hash<std::string> hash;
    std::string signatures;
    for (const graph::Node* call : find_collectives(function)) {
      signatures += signature(*call);
      if (!first_call_) first_call_ = {call->as<graph::op::Collective>(), hash(signatures), 0};
    }
    has_checks_ = !find_checks(function).empty();
    compiled_ =
        platform.prepare(std::move(function), evaluator_ ? "BackgroundCompileTime" : "CompileTime");
    if (first_call_)
      first_call_->program_fingerprint =
          hash(signatures + std::to_string(compiled_->fingerprint()));
  } catch (const std::exception& error) {
    compile_error_ = error.what();
    if (evaluator_) {
      std::fprintf(stderr, "torch_xla: warning: %s did not compile, and goes on without: %s\n",
                   name().c_str(), error.what());
    }
  }
}

bool Program::can_run(const Launch& launch) const {
  return has(launch.tier) && !failure_among(launch);
}

Finish Program::start(const Target& target, const Launch& launch, int launch_id) const noexcept {
  try {
    if (!has(launch.tier)) throw std::runtime_error("it did not compile: " + compile_error_);
    return execute(target, launch, launch_id);
  } catch (const std::exception& error) {
    return finished(fail(launch, cause_of(error, name(), has_effects())));
  }
}

Outcome Program::fail(const Launch& launch, std::exception_ptr error) const {
  const auto failure = std::make_shared<Failure>(std::move(error));
  return {failure, fail_all(launch, failure).effects_failure};
}

Finish Program::execute(const Target& target, const Launch& launch, int launch_id) const {
  const auto start = spans::Clock::now();
  if (launch.tier == Tier::kEvaluated) metrics::count("EvaluatedPrograms");
  if (launch.tier == Tier::kCompiled && evaluator_ && !has_changed_tier_.test_and_set())
    target.platform.before_changing_tier();
  std::list<Memory> stand_ins;
  std::vector<Memory*> arguments;
  arguments.reserve(launch.arguments.size());
  graph::Values parameters;
  for (size_t i = 0; i < launch.arguments.size(); ++i) {
    Array& argument = array(launch.arguments[i]);
    const std::shared_ptr<Failure> failure = argument.failure;
    if (!failure || launch_id != 0) {
      arguments.push_back(&argument.memory);
      continue;
    }
    if (parameters.empty()) {
      // Peers must never be sent numbers that were computed from a stand-in.
      if (has_effects()) return finished(fail_all(launch, failure));
      parameters = graph::decode(key_).parameters;
    }
    arguments.push_back(&stand_ins.emplace_back(target.zeros(parameters[i].shape())));
  }

  const auto results = std::make_shared<Executable::Results>(
      launch.resume ? launch.resume(arguments, launch.scalars)
                    : executable(launch.tier)->start(target, arguments, launch.scalars, launch_id));
  for (size_t i = 0; i < launch.outputs.size(); ++i) {
    Array& output = array(launch.outputs[i]);
    output.memory = std::move(results->outputs[i]);
    output.share.claim(target.index, output.bytes);
  }
  return [this, &launch, results, start, device = target.index] {
    Outcome outcome = finish(launch, *results);
    note_time(*this, device, start);
    return outcome;
  };
}

Outcome Program::finish(const Launch& launch, Executable::Results& results) const noexcept {
  const std::shared_ptr<Failure> earlier = failure_among(launch);
  try {
    results.wait();
    if (earlier && has_effects()) return fail_all(launch, earlier);
    if (!earlier && results.broken_checks.empty()) return {};
    return poison_dependents(launch, results.broken_checks);
  } catch (const std::exception& error) {
    return earlier ? fail_all(launch, earlier)
                   : fail(launch, cause_of(error, name(), has_effects()));
  }
}

bool Program::has_effects() const {
  return std::ranges::any_of(graph::records_of(key_), &graph::Record::has_effect);
}

Outcome Program::fail_all(const Launch& launch, const std::shared_ptr<Failure>& failure) const {
  for (const auto& output : launch.outputs) array(output).failure = failure;
  return {.effects_failure = has_effects() ? failure : nullptr};
}

Outcome Program::poison_dependents(const Launch& launch,
                                   std::span<const Executable::BrokenCheck> broken_checks) const {
  const graph::Function function = graph::decode(key_);
  std::vector<const graph::Node*> sources;
  std::vector<std::shared_ptr<Failure>> failures;
  for (size_t i = 0; i < launch.arguments.size(); ++i) {
    if (const std::shared_ptr<Failure> failure = array(launch.arguments[i]).failure) {
      sources.push_back(&function.parameters[i].node());
      failures.push_back(failure);
    }
  }
  Outcome outcome;
  for (const graph::Node* check : find_checks(function)) {
    const auto broken =
        std::ranges::find(broken_checks, check->results().front().id, &Executable::BrokenCheck::id);
    if (broken == broken_checks.end()) continue;
    // An index that was itself computed from poisoned values is no error of its own.
    const graph::Function up_to_check{.outputs = check->operands};
    if (find_dependents(up_to_check, sources).front() >= 0) continue;
    sources.push_back(check);
    failures.push_back(std::make_shared<Failure>(broken->verdict));
    if (!outcome.failure) outcome.failure = failures.back();
  }
  const graph::Ints dependents = find_dependents(function, sources);
  for (size_t i = 0; i < dependents.size(); ++i) {
    if (dependents[i] < 0) continue;
    if (i < launch.outputs.size()) {
      array(launch.outputs[i]).failure = failures[dependents[i]];
    } else {
      outcome.effects_failure = failures[dependents[i]];
    }
  }
  return outcome;
}

}  // namespace lockstep::runtime
