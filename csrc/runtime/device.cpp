#include "runtime/device.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "graph/builder.h"
#include "runtime/diagnosis/events.h"
#include "runtime/diagnosis/metrics.h"
#include "runtime/forecast.h"
#include "runtime/one_op.h"
#include "runtime/runner.h"

namespace lockstep::runtime {
namespace {

// Recording may run this far ahead of the running program. Each one that waits holds its inputs.
constexpr TaskQueue::Ticket kWaitingPrograms = 2;

// A loop with more reads than this, as generation is, has no steps to be warned about.
constexpr int64_t kMostReadsTold = 32;

constexpr const char* kLoop = "a loop with no sync()";

[[noreturn]] void refuse_to_split(const std::string& cause) {
  throw std::runtime_error(cause +
                           " would split the graph inside torch_xla.compile(full_graph=True). Move "
                           "it out of the compiled code, or drop full_graph.");
}

// DDP reads such values when it rebuilds its buckets, which a whole graph must allow.
bool needs_only_uploads_and_effects(const graph::Values& values) {
  return std::ranges::none_of(graph::postorder(values), [](const graph::Node* node) {
    using enum graph::Op;
    return !node->has_effect() && node->op != kData && node->op != kReshape;
  });
}

void tell_collectives(const Program& program, std::span<const uint64_t> births) {
  for (const auto& [kind, bytes, origin] : program.partitioning()->collectives) {
    events::tell({.kind = events::Kind::kCollective,
                  .detail = kind,
                  .program = program.number(),
                  .birth = origin >= 0 && origin < std::ssize(births) ? births[origin] : 0,
                  .bytes = bytes});
  }
}

}  // namespace

std::atomic<Mode>& mode_of(int index) {
  static std::array<std::atomic<Mode>, kMostDevices> modes{};
  return modes.at(index);
}

Device::Device(Compiler& compiler, int index, InterruptCheck check_interrupt,
               FailureHandler on_effects_failure, Limits limits)
    : compiler_(compiler),
      target_(compiler.platform(), index),
      check_interrupt_(std::move(check_interrupt)),
      on_effects_failure_(std::move(on_effects_failure)),
      limits_(limits),
      forecast_(std::make_unique<Forecast>(target_, launcher_)) {}

Device::~Device() = default;

std::shared_ptr<Peers> Device::peers() {
  const std::scoped_lock lock(mutex_);
  return peers_;
}

void Device::set_peers(std::shared_ptr<Peers> peers) {
  const std::scoped_lock lock(mutex_);
  peers_ = std::move(peers);
}

graph::Value Device::adopt(graph::Shape shape, const graph::Tiling* tiling, Memory memory) const {
  auto array = std::make_shared<Array>();
  array->tiling = tiling;
  array->memory = std::move(memory);
  array->share.claim(target_.index, tile_shape(tiling, shape).bytes());
  return graph::data(shape, std::move(array));
}

graph::Value Device::upload(graph::Shape shape, const void* row_major,
                            const graph::Tiling* tiling) {
  if (events::explaining > 0) events::tell({events::Kind::kUpload, shape.text()});
  const metrics::Timer timer("TransferToDeviceTime");
  const spans::Scope span(spans::Track::kTransfers, target_.index, "xla::upload");
  const auto* bytes = static_cast<const std::byte*>(row_major);
  graph::Value value = adopt(
      shape, tiling,
      tiling != nullptr ? target_.upload(shape, tiling, bytes) : target_.upload(shape, bytes));
  usage::note_run(target_.index, 0);
  const std::scoped_lock lock(mutex_);
  upload_bytes_ += shape.bytes();
  return value;
}

graph::Value Device::copy_from(Device& source, const graph::Value& value) {
  if (Lock lock(source.mutex_); value.is_pending()) {
    constexpr const char* kCause = "a copy to another device";
    if (source.mode() == Mode::kWholeGraph) refuse_to_split(kCause);
    source.cut(std::move(lock), kCause, {value});
  }
  const auto copy = std::make_shared<Array>();
  // Holding `value` keeps the source's later programs from overwriting it.
  copy->ticket = launcher_.push_quietly([this, &source, value, copy] {
    const Array& original = array(value.result().data);
    source.launcher_.wait(original.ticket);
    Outcome outcome;
    try {
      if (!original.failure.load()) copy->memory = target_.copy(value.shape(), original.memory);
      copy->share.claim(target_.index, value.shape().bytes());
    } catch (const std::exception&) {
      outcome.failure = std::make_shared<Failure>(std::current_exception());
    }
    copy->failure = outcome.failure ? outcome.failure : original.failure.load();
    return [this, outcome] { report(outcome); };
  });
  launcher_.wake();
  return graph::data(value.shape(), copy);
}

graph::Value Device::upload_if_zeros(const graph::Value& value) {
  if (!inspect([&] { return is_zeros(value); })) return value;
  // This is no batch that the step will drop, so it does not count towards the limit on uploads.
  return adopt(value.shape(), nullptr, target_.zeros(value.shape()));
}

graph::Values Device::all_pending() {
  const std::scoped_lock lock(mutex_);
  graph::Values values;
  for (const std::weak_ptr<Holder>& written : written_) {
    if (const std::shared_ptr<Holder> holder = written.lock()) holder->append_pending(values);
  }
  return values;
}

graph::Value Device::latest_pending() {
  const std::scoped_lock lock(mutex_);
  graph::Value latest;
  int64_t latest_write = 0;
  for (const std::weak_ptr<Holder>& written : written_ | std::views::reverse) {
    const std::shared_ptr<Holder> holder = written.lock();
    if (!holder || holder->last_write_ < latest_write) continue;
    graph::Values values;
    holder->append_pending(values);
    if (values.empty() || !is_float(values.back().dtype()) || values.back().size() == 0) continue;
    latest = values.back();
    latest_write = holder->last_write_;
  }
  return latest;
}

void Device::note_input(Holder& holder, bool is_for_autograd, const graph::Value& value,
                        uint64_t since) {
  if (!OneOp::is_open())
    is_for_autograd ? loops_.on_read_for_autograd() : loops_.on_read(holder.trail_);
  forecast_->on_read(value, since);
}

void Device::track(Lock lock, const std::shared_ptr<Holder>& holder, const graph::Value& written) {
  if (std::exchange(holder->last_write_, ++writes_) == 0) written_.push_back(holder);
  if (!OneOp::is_open()) loops_.on_write(holder->trail_, written.is_pending());
  if (spans::are_kept() && !recording_since_) recording_since_ = spans::Clock::now();
  if (mode() == Mode::kWholeGraph || Uncut::is_wanted()) return;
  if (mode() == Mode::kEager) {
    cut_all(std::move(lock), "eager mode");
  } else if (writes_ > limits_.writes || upload_bytes_ > limits_.upload_bytes ||
             written.result().depth > limits_.elementwise_depth) {
    metrics::count("CutAtLimit");
    const bool holds_much = upload_bytes_ > limits_.upload_bytes;
    // Each program that waits would hold as much again.
    if (cut_all(std::move(lock), "too much pending work") != 0 && holds_much)
      wait_for(launcher_.last_pushed());
  } else if (loops_.is_cut_due() && mode() == Mode::kLazy && !OneOp::is_open()) {
    cut_all(std::move(lock), kLoop);
  }
}

graph::Values Device::record_effect(const std::function<graph::Values(graph::Value)>& build,
                                    const graph::Ints& replicas) {
  Lock lock(mutex_);
  while (last_effect_ && replicas != effect_replicas_) {
    cut(std::move(lock), "a collective among other ranks");
    lock = Lock(mutex_);
  }
  effect_replicas_ = replicas;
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
  ++steps_;
  reads_in_step_ = 0;
  const int64_t program = cut_all(std::move(lock), "sync()");
  raise_unseen_failure();
  return program;
}

void Device::end_step() {
  Lock lock(mutex_);
  if (std::exchange(synced_in_step_, false) || mode() == Mode::kWholeGraph) return;
  ++steps_;
  reads_in_step_ = 0;
  cut_all(std::move(lock), "an optimizer step with no sync()");
}

void Device::end_backward() {
  Lock lock(mutex_);
  if (++backward_passes_ >= 2 && mode() != Mode::kWholeGraph)
    cut_all(std::move(lock), "a second backward pass with no sync()");
}

void Device::release_memory() {
  if (target_.platform.cuts_to_free_memory() && mode() != Mode::kWholeGraph)
    cut_all(Lock(mutex_), "a storage being freed");
}

void Device::submit_effects() { cut(Lock(mutex_), "collectives that others may wait for"); }

Device::HostTask Device::submit_host_task(std::function<void()> task) {
  submit_effects();
  halt_head_start();
  auto packaged = std::make_shared<std::packaged_task<void()>>(std::move(task));
  std::shared_future<void> outcome = packaged->get_future();
  const TaskQueue::Ticket ticket = launcher_.push_quietly([this, packaged] {
    launcher_.wait_for_earlier_work();
    (*packaged)();
    return [] {};
  });
  launcher_.wake();
  return {ticket, std::move(outcome)};
}

void Device::wait(const HostTask& task) {
  wait_for(task.ticket);
  // An earlier program's failure is the cause of the task's, if both failed.
  raise_unseen_failure();
  task.outcome.get();
}

void Device::wait_until_idle() {
  halt_head_start();
  wait_for(launcher_.last_pushed());
  raise_unseen_failure();
}

// Forgets the latest holders that have nothing pending, so that each is looked at once.
bool Device::is_all_that_is_pending(const graph::Values& values) {
  for (auto next = written_.end(); next != written_.begin();) {
    const std::shared_ptr<Holder> holder = (--next)->lock();
    graph::Values held;
    if (holder) holder->append_pending(held);
    const auto is_given = [&](const graph::Value& value) {
      return std::ranges::any_of(
          values, [&](const graph::Value& each) { return &each.result() == &value.result(); });
    };
    if (!std::ranges::all_of(held, is_given)) return false;
    if (!held.empty()) continue;
    if (holder) holder->last_write_ = 0;
    next = written_.erase(next);
  }
  return true;
}

void Device::cut_for_read(std::span<const graph::Value> values) {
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
    cut_all(std::move(lock), events::ReadingFor::cause(), std::move(pending));
  } else {
    loops_.on_wait_for_device(is_all_that_is_pending(pending));
    cut(std::move(lock), events::ReadingFor::cause(), std::move(pending));
  }
}

const Array& Device::await(const graph::Value& value) {
  const Array& contents = array(value.result().data);
  wait_for(contents.ticket);
  raise_unseen_failure();
  if (const std::shared_ptr<Failure> failure = contents.failure) failure->raise();
  return contents;
}

void Device::compute(std::span<const graph::Value> values) {
  cut_for_read(values);
  for (const graph::Value& value : values) await(value);
}

std::vector<HostContents> Device::read(std::span<const graph::Value> values) {
  cut_for_read(values);
  const metrics::Timer timer("TransferFromDeviceTime");
  const spans::Scope span(spans::Track::kTransfers, target_.index, "xla::wait and download");
  std::vector<HostContents> contents;
  for (const graph::Value& value : values) {
    if (events::explaining > 0) events::tell({events::Kind::kDownload, value.shape().text()});
    contents.emplace_back(await(value).memory, value.shape());
  }
  return contents;
}

void Device::cancel() {
  cancelled_ = true;
  halt_head_start();
  // A native collective whose members will not come never returns.
  if (!peers()) wait_for(launcher_.last_pushed());
}

// The roots go in the order of their last writes, which is the same in a first step, that also
// makes the optimizer's state, as in the later ones.
int64_t Device::cut_all(Lock lock, const char* cause, graph::Values roots) {
  std::vector<std::pair<int64_t, std::shared_ptr<Holder>>> holders;
  for (const std::weak_ptr<Holder>& written : written_) {
    if (std::shared_ptr<Holder> holder = written.lock()) {
      const int64_t last_write = std::exchange(holder->last_write_, 0);
      holders.emplace_back(last_write, std::move(holder));
    }
  }
  std::ranges::sort(holders);
  for (const auto& [last_write, holder] : holders) holder->append_pending(roots);
  holders.clear();
  written_.clear();
  writes_ = 0;
  upload_bytes_ = 0;
  backward_passes_ = 0;
  loops_.on_cut(cause == std::string_view(kLoop));
  if (roots.empty() && !last_effect_) forecast_->drop_step();
  return cut(std::move(lock), cause, std::move(roots));
}

// The next program's key needs the tilings of this one's outputs, which only its compile settles.
// Returns false if another thread has cut meanwhile.
bool Device::await_tilings(Lock& lock, const Program& program) {
  if (!target_.platform.settings().partitions || compiler_.has_compiled(program)) return true;
  const TaskQueue::Ticket last = launcher_.last_pushed();
  lock.unlock();
  compiler_.wait(program, check_interrupt_);
  lock.lock();
  return launcher_.last_pushed() == last;
}

int64_t Device::cut(Lock lock, const char* cause, graph::Values roots) {
  if (last_effect_) roots.push_back(std::move(last_effect_));
  if (roots.empty()) return 0;

  graph::Trace trace = graph::trace(roots);
  const Compiler::Choice choice = compiler_.choose(trace, target_.index);
  const std::shared_ptr<const Program>& program = choice.program;
  if (!await_tilings(lock, *program)) {
    trace = {};
    std::erase_if(roots, [](const graph::Value& root) { return !root.is_pending(); });
    return cut(std::move(lock), cause, std::move(roots));
  }
  const Partitioning* partitioning =
      target_.platform.settings().partitions ? program->partitioning() : nullptr;
  const auto work = std::make_shared<Launch>(Launch::of(trace, choice.tier));
  if (is_hurried_ && is_idle()) is_hurried_ = false;
  for (size_t i = 0; i < trace.outputs.size(); ++i) {
    Array& output = array(work->outputs[i]);
    if (partitioning != nullptr) output.tiling = partitioning->outputs[i];
    output.bytes = tile_shape(output.tiling, trace.outputs[i].shape()).bytes();
  }
  forecast_->on_cut(program, *work, trace.outputs);
  // Pushing under the mutex keeps programs, and so collectives, in the order they were recorded.
  const TaskQueue::Ticket ticket = launcher_.push_quietly(
      [this, program, work] {
        return [this, program, work, finish = launch(program, *work)] { report(finish()); };
      },
      program);
  for (const auto& output : work->outputs) array(output).ticket = ticket;
  commit(trace, work->outputs);
  trace.outputs.clear();
  roots.clear();
  const int64_t step = steps_;
  const bool tells_read =
      cause == std::string_view(events::kRead) && ++reads_in_step_ <= kMostReadsTold;
  const auto since = std::exchange(recording_since_, std::nullopt);
  lock.unlock();
  if (since)
    spans::add(
        {spans::Track::kRecording, target_.index, "xla::record", *since, spans::Clock::now()});
  if (choice.tier == Tier::kEvaluated && program->evaluator()->estimate().is_brief) {
    launcher_.run_here_or_wake(ticket, [&] { return program->evaluator()->waits_for_nobody(); });
  } else {
    launcher_.wake();
  }
  // A promoted program is waited for here, where Ctrl-C can end the wait.
  if (choice.tier == Tier::kCompiled && program->evaluator() != nullptr) {
    try {
      compiler_.wait(*program, check_interrupt_);
    } catch (...) {
      is_hurried_ = true;
      throw;
    }
  }
  if (choice.is_new || tells_read || events::explaining > 0)
    events::tell({.kind = events::Kind::kCut,
                  .detail = cause,
                  .program = program->number(),
                  .ops = trace.op_count,
                  .is_new = choice.is_new,
                  .step = step});
  if (partitioning != nullptr && events::explaining > 0) tell_collectives(*program, trace.births);
  if (ticket > kWaitingPrograms + 1) wait_for(ticket - kWaitingPrograms - 1);
  return program->number();
}

// False if it has given up.
bool Device::await_compile(const Program& program) const {
  struct GivenUp : std::exception {};
  try {
    compiler_.wait(program, [&] {
      if (cancelled_ || (is_hurried_ && program.evaluator() != nullptr)) throw GivenUp();
    });
    return true;
  } catch (const GivenUp&) {
    return false;
  }
}

Finish Device::launch(const std::shared_ptr<const Program>& program, Launch& launch) {
  if (launch.tier == Tier::kCompiled && !cancelled_)
    launch.tier = await_compile(*program) ? program->nearest_to(launch.tier) : Tier::kEvaluated;
  if (cancelled_) {
    const auto failure = std::make_shared<Failure>(std::make_exception_ptr(
        std::runtime_error("this value was never computed, because the process is exiting")));
    for (const auto& output : launch.outputs) array(output).failure = failure;
    return finished({});
  }
  launcher_.wait_for_unshared_checks(*program);
  return Runner(target_, compiler_, launcher_, peers()).start(program, launch);
}

void Device::report(const Outcome& outcome) {
  if (!outcome.failure && !outcome.effects_failure) return;
  Lock lock(mutex_);
  if (outcome.failure) failures_.push_back(outcome.failure);
  lock.unlock();
  if (!outcome.effects_failure) return;
  const std::string reason = outcome.effects_failure->message();
  const std::shared_ptr<Peers> others = peers();
  others ? others->fail(reason) : on_effects_failure_(reason);
}

void Device::wait_for(TaskQueue::Ticket ticket) {
  launcher_.wait(ticket, [this] {
    if (check_interrupt_) check_interrupt_();
    try {
      if (const std::shared_ptr<Peers> others = peers()) others->check_progress();
    } catch (const std::exception&) {
      raise_unseen_failure();  // An earlier program's is the cause.
      throw;
    }
  });
}

void Device::halt_head_start() {
  const std::scoped_lock lock(mutex_);
  forecast_->halt();
}

// Raises the earliest, which explains the others. They still fail any read of what they poisoned.
void Device::raise_unseen_failure() {
  Lock lock(mutex_);
  const auto failures = std::exchange(failures_, {});
  lock.unlock();
  for (const auto& failure : failures) {
    if (!failure->raised) failure->raise();
  }
}

}  // namespace lockstep::runtime
