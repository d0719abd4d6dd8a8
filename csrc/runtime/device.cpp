#include "runtime/device.h"

#include <algorithm>

#include "graph/builder.h"
#include "runtime/metrics.h"

namespace lockstep::runtime {
namespace {

constexpr size_t kCachedPrograms = 1024;

// Recording may run this far ahead of the running program. Each one that waits holds its inputs.
constexpr JobQueue::Ticket kWaitingPrograms = 2;

std::atomic<Mode> current_mode{Mode::kLazy};

[[noreturn]] void refuse_to_split(const std::string& cause) {
  throw std::runtime_error(cause +
                           " would split the graph inside torch_xla.compile(full_graph=True). Move "
                           "it out of the compiled code, or drop full_graph.");
}

// DDP reads such values when it rebuilds its buckets, which a whole graph must allow.
bool needs_only_uploads_and_effects(const graph::Values& values) {
  return std::ranges::none_of(graph::postorder(values), [](const graph::Node* node) {
    using enum graph::Op;
    const bool has_effect = node->results().back().shape.dtype() == graph::DType::kToken;
    return !has_effect && node->op != kData && node->op != kReshape;
  });
}

}  // namespace

Mode mode() { return current_mode.load(std::memory_order_relaxed); }

void set_mode(Mode new_mode) { current_mode = new_mode; }

Device::Device(Target target, InterruptCheck check_interrupt, FailureHandler on_effects_failure,
               Limits limits)
    : target_(std::move(target)),
      check_interrupt_(std::move(check_interrupt)),
      on_effects_failure_(std::move(on_effects_failure)),
      limits_(limits),
      cache_(kCachedPrograms) {}

graph::Value Device::upload(graph::Shape shape, const void* row_major) {
  const metrics::Timer timer("TransferToDeviceTime");
  auto array = std::make_shared<Array>();
  array->buffer = target_.upload(shape, row_major);
  const std::scoped_lock lock(mutex_);
  upload_bytes_ += shape.bytes();
  return graph::data(shape, std::move(array));
}

void Device::track(Lock lock, const std::shared_ptr<Holder>& holder, const graph::Value& written) {
  if (!std::exchange(holder->tracked_, true)) written_.push_back(holder);
  if (mode() == Mode::kWholeGraph) return;
  if (mode() == Mode::kEager) {
    cut_all(std::move(lock));
  } else if (++writes_ > limits_.writes || upload_bytes_ > limits_.upload_bytes ||
             written.result().depth > limits_.elementwise_depth) {
    metrics::count("CutAtLimit");
    const bool holds_much = upload_bytes_ > limits_.upload_bytes;
    // Each program that waits would hold as much again.
    if (cut_all(std::move(lock)) != 0 && holds_much)
      launcher_.wait(launcher_.last_pushed(), check_interrupt_);
  }
}

graph::Values Device::record_effect(const std::function<graph::Values(graph::Value)>& build) {
  const std::scoped_lock lock(mutex_);
  graph::Values results = build(last_effect_ ? last_effect_ : graph::token());
  last_effect_ = std::move(results.back());
  results.pop_back();
  return results;
}

int64_t Device::sync() {
  if (mode() == Mode::kWholeGraph) refuse_to_split("sync()");
  metrics::count("MarkStep");
  Lock lock(mutex_);
  synced_in_step_ = true;
  const int64_t program = cut_all(std::move(lock));
  raise_unseen_failure();
  return program;
}

void Device::end_step() {
  Lock lock(mutex_);
  if (!std::exchange(synced_in_step_, false) && mode() != Mode::kWholeGraph)
    cut_all(std::move(lock));
}

void Device::release_memory() {
  if (mode() != Mode::kWholeGraph) cut_all(Lock(mutex_));
}

void Device::submit_effects() { cut(Lock(mutex_), {}); }

Device::HostJob Device::submit_host_job(std::function<void()> job) {
  submit_effects();
  auto task = std::make_shared<std::packaged_task<void()>>(std::move(job));
  std::shared_future<void> outcome = task->get_future();
  return {launcher_.push([task] { (*task)(); }), std::move(outcome)};
}

void Device::wait(const HostJob& job) {
  launcher_.wait(job.ticket, check_interrupt_);
  // An earlier program's failure is the cause of the job's, if both failed.
  raise_unseen_failure();
  job.outcome.get();
}

void Device::wait_until_idle() {
  launcher_.wait(launcher_.last_pushed(), check_interrupt_);
  raise_unseen_failure();
}

std::vector<HostContents> Device::read(std::span<const graph::Value> values) {
  Lock lock(mutex_);
  graph::Values pending;
  for (const graph::Value& value : values) {
    if (value.is_pending()) pending.push_back(value);
  }
  if (pending.empty()) {
    lock.unlock();
  } else if (mode() == Mode::kWholeGraph && !needs_only_uploads_and_effects(pending)) {
    refuse_to_split("reading " + pending.front().shape().text() + " on the host");
  } else if (2 * writes_ > limits_.writes || 2 * upload_bytes_ > limits_.upload_bytes) {
    // A read recurs at the same place in each pass of a loop, which the hard limit would not.
    cut_all(std::move(lock), std::move(pending));
  } else {
    cut(std::move(lock), std::move(pending));
  }

  const metrics::Timer timer("TransferFromDeviceTime");
  std::vector<HostContents> contents;
  for (const graph::Value& value : values) {
    const auto& array = static_cast<const Array&>(*value.result().data);
    launcher_.wait(array.ticket, check_interrupt_);
    raise_unseen_failure();
    if (array.failure) array.failure->raise();
    contents.emplace_back(array.buffer, value.shape());
  }
  return contents;
}

void Device::cancel() {
  cancelled_ = true;
  compiler_.wait(compiler_.last_pushed(), check_interrupt_);
  launcher_.wait(launcher_.last_pushed(), check_interrupt_);
}

int64_t Device::cut_all(Lock lock, graph::Values roots) {
  for (const std::weak_ptr<Holder>& written : written_) {
    if (const std::shared_ptr<Holder> holder = written.lock()) {
      holder->tracked_ = false;
      holder->append_pending(roots);
    }
  }
  written_.clear();
  writes_ = 0;
  upload_bytes_ = 0;
  return cut(std::move(lock), std::move(roots));
}

int64_t Device::cut(Lock lock, graph::Values roots) {
  if (last_effect_) roots.push_back(std::move(last_effect_));
  if (roots.empty()) return 0;

  graph::Trace trace = graph::trace(roots);
  std::shared_ptr<Program> program = cache_.find(trace.key);
  metrics::count(program ? "CachedCompile" : "UncachedCompile");
  if (!program) {
    program = std::make_shared<Program>(std::move(trace.key), ++program_count_);
    program->compiled = compiler_.push([this, program] { program->compile(target_); });
    cache_.insert(program);
  }

  Launch work{std::move(trace.arguments), std::move(trace.scalars)};
  for (size_t i = 0; i < trace.outputs.size(); ++i)
    work.outputs.push_back(std::make_shared<Array>());
  const auto outputs = work.outputs;
  // Pushing under the mutex keeps programs, and so collectives, in the order they were recorded.
  const JobQueue::Ticket ticket =
      launcher_.push([this, program, work = std::move(work)] { launch(*program, work); });
  for (const auto& output : outputs) static_cast<Array&>(*output).ticket = ticket;
  commit(trace, outputs);
  trace.outputs.clear();
  roots.clear();
  lock.unlock();

  compiler_.wait(program->compiled, check_interrupt_);
  if (ticket > kWaitingPrograms + 1)
    launcher_.wait(ticket - kWaitingPrograms - 1, check_interrupt_);
  return program->number();
}

void Device::launch(const Program& program, const Launch& launch) {
  if (cancelled_) {
    const auto failure = std::make_shared<Failure>(std::make_exception_ptr(
        std::runtime_error("this value was never computed, because the process is exiting")));
    for (const auto& output : launch.outputs) static_cast<Array&>(*output).failure = failure;
    return;
  }
  compiler_.wait(program.compiled);
  const Outcome outcome = program.run(target_, launch);
  if (!outcome.failure && !outcome.effects_failure) return;
  Lock lock(mutex_);
  if (outcome.failure) failures_.push_back(outcome.failure);
  lock.unlock();
  if (outcome.effects_failure) on_effects_failure_(outcome.effects_failure->message());
}

// Raises the earliest, which explains the others. They still fail any read of what they spoilt.
void Device::raise_unseen_failure() {
  Lock lock(mutex_);
  const auto failures = std::exchange(failures_, {});
  lock.unlock();
  for (const auto& failure : failures) {
    if (!failure->raised) failure->raise();
  }
}

}  // namespace lockstep::runtime
