// One device's recording state, and the cuts that turn it into queued programs.
//
// One mutex guards the state, because any thread may record. Nothing waits or
// calls Python while holding it.
#pragma once

#include <future>

#include "runtime/diagnosis/spans.h"
#include "runtime/launch_queue.h"
#include "runtime/loop_finder.h"
#include "runtime/peers.h"

namespace lockstep::runtime {

class Forecast;

// Holds values on behalf of tensors. `sync` computes whatever is pending in any holder.
class Holder {
 public:
  virtual ~Holder() = default;
  virtual void append_pending(graph::Values& values) const = 0;

 private:
  friend class Device;
  // The number of the latest write, or 0 if there has been none since the last whole cut.
  int64_t last_write_ = 0;
  LoopFinder::Trail trail_;
};

// A loop that never syncs is cut at these limits, or at a host read past half of one.
struct Limits {
  int64_t writes = 20'000;
  int64_t upload_bytes = int64_t{128} << 20;
  int32_t elementwise_depth = 256;
};

enum class Mode : uint8_t {
  kLazy,
  // The same, but a loop is not cut for being one.
  kOneStep,
  // Every write is cut.
  kEager,
  // Nothing is cut on its own account, and a sync or a read that would compute is an error.
  kWholeGraph,
};

// The most devices of a process: as many as torch's device index can count.
inline constexpr int kMostDevices = 128;

// The mode of a device. Setting it does not start the runtime.
std::atomic<Mode>& mode_of(int index);

// While one exists, this thread's writes cut nothing.
class Uncut {
 public:
  Uncut() { ++depth; }
  Uncut(const Uncut&) = delete;
  Uncut& operator=(const Uncut&) = delete;
  ~Uncut() { --depth; }

  static bool is_wanted() { return depth > 0; }

 private:
  static inline thread_local int depth = 0;
};

class Device {
 public:
  // Called on the launch thread when a failure keeps effects from running as they should.
  using FailureHandler = std::function<void(const std::string&)>;

  Device(Compiler& compiler, int index, InterruptCheck check_interrupt,
         FailureHandler on_effects_failure, Limits limits = {});
  ~Device();

  const Target& target() const { return target_; }
  Compiler& compiler() const { return compiler_; }

  // Null unless the device is a replica that runs native collectives. Set it while it is idle.
  std::shared_ptr<Peers> peers();
  void set_peers(std::shared_ptr<Peers> peers);

  graph::Value upload(graph::Shape shape, const void* row_major,
                      const graph::Tiling* tiling = nullptr);
  // Makes a value of what is already on the device.
  graph::Value adopt(graph::Shape shape, const graph::Tiling* tiling, Memory memory) const;
  // Has `source` compute its `value`, and queues a copy of that. It waits for neither.
  graph::Value copy_from(Device& source, const graph::Value& value);

  // If `value` is zeros that are yet to be computed, an upload of them. An optimizer's first step
  // then has the structure of the later ones.
  graph::Value upload_if_zeros(const graph::Value& value);

  // Runs `look`, which reads holders, under the mutex.
  template <class Look>
  auto inspect(Look look) {
    const std::scoped_lock lock(mutex_);
    return look();
  }

  // The same for an op that takes `holder` as an input.
  template <class Look>
  graph::Value take_input(Holder& holder, bool is_for_autograd, Look look) {
    const std::scoped_lock lock(mutex_);
    const uint64_t since = graph::Node::now();
    graph::Value value = look();
    note_input(holder, is_for_autograd, value, since);
    return value;
  }

  // The last floating value that was written and is still pending, if there is one.
  graph::Value latest_pending();
  // What `sync` would compute.
  graph::Values all_pending();

  // Runs `change`, which puts `written` into `holder`, under the mutex. It may cut afterwards.
  template <class Change>
  void update(const std::shared_ptr<Holder>& holder, const graph::Value& written, Change change) {
    std::unique_lock lock(mutex_);
    change();
    track(std::move(lock), holder, written);
  }

  // Records a node with a side effect. `build` takes the token of the previous one and returns the
  // node's results with its own token last. Effects run in this order, each in the first cut after
  // it, whether or not anything uses its results. Returns those results. Effects for
  // different `replicas` go into different programs.
  graph::Values record_effect(const std::function<graph::Values(graph::Value)>& build,
                              const graph::Ints& replicas = {});

  // Queues all pending work, and raises any failure that is known by then. Returns the number of
  // the program, or 0 if nothing was pending.
  int64_t sync();

  // Marks the end of a training step, and cuts if the program has not synced since the last one.
  void end_step();

  // Marks the end of a backward pass that adds to gradients, and cuts at every second one. XLA
  // fuses a chain of sums, and would hold each pass's gradients until the last.
  void end_backward();
  // Cuts, if the platform needs it and the mode allows, so that what only pending nodes refer to
  // can be freed.
  void release_memory();

  void submit_effects();

  // Queues `task` behind all pending effects, and returns its outcome. The launch thread runs it
  // alone, so it may do what an effect does.
  struct HostTask {
    TaskQueue::Ticket ticket;
    std::shared_future<void> outcome;
  };
  HostTask submit_host_task(std::function<void()> task);
  void wait(const HostTask& task);

  // Waits for queued work, without cutting.
  void wait_until_idle();
  bool is_idle() const { return launcher_.is_idle(); }
  TaskQueue::Ticket last_queued() const { return launcher_.last_pushed(); }

  // Computes `values`. Each must outlive its contents.
  std::vector<HostContents> read(std::span<const graph::Value> values);
  // The same, but they stay where they are.
  void compute(std::span<const graph::Value> values);

  // For an exit by exception: queued programs are skipped, and only running work is waited for.
  void cancel();

 private:
  using Lock = std::unique_lock<std::mutex>;

  void note_input(Holder& holder, bool is_for_autograd, const graph::Value& value, uint64_t since);
  void track(Lock lock, const std::shared_ptr<Holder>& holder, const graph::Value& written);
  int64_t cut_all(Lock lock, const char* cause, graph::Values roots = {});
  int64_t cut(Lock lock, const char* cause, graph::Values roots = {});
  bool await_tilings(Lock& lock, const Program& program);
  void cut_for_read(std::span<const graph::Value> values);
  const Array& await(const graph::Value& value);
  bool is_all_that_is_pending(const graph::Values& values);
  Finish launch(const std::shared_ptr<const Program>& program, Launch& launch);
  void report(const Outcome& outcome);
  bool await_compile(const Program& program) const;
  void wait_for(TaskQueue::Ticket ticket);
  void halt_head_start();
  Mode mode() const { return mode_of(target_.index).load(std::memory_order_relaxed); }
  void raise_unseen_failure();

  Compiler& compiler_;
  const Target target_;
  const InterruptCheck check_interrupt_;
  const FailureHandler on_effects_failure_;
  const Limits limits_;

  std::mutex mutex_;
  std::vector<std::weak_ptr<Holder>> written_;
  LoopFinder loops_;
  graph::Value last_effect_;
  graph::Ints effect_replicas_;
  std::shared_ptr<Peers> peers_;
  int64_t writes_ = 0;
  int64_t upload_bytes_ = 0;
  int64_t backward_passes_ = 0;
  bool synced_in_step_ = true;
  int64_t steps_ = 0;
  int64_t reads_in_step_ = 0;
  // Of the first write since the last cut, while spans are kept.
  std::optional<spans::Clock::time_point> recording_since_;
  std::vector<std::shared_ptr<Failure>> failures_;
  std::atomic<bool> cancelled_{false};
  // Set from an interrupt of the wait for a promoted program until the device is idle.
  std::atomic<bool> is_hurried_{false};

  LaunchQueue launcher_{compiler_};
  const std::unique_ptr<Forecast> forecast_;
};

}  // namespace lockstep::runtime
