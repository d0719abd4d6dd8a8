// A device's work, in order. Where launches are queued, one thread starts each task and another
// waits for its end, so that the device gets a program before the last one has ended.
#pragma once

#include <map>

#include "runtime/compiler.h"

namespace lockstep::runtime {

class LaunchQueue {
 public:
  using Ticket = TaskQueue::Ticket;
  // Starts some work, and returns what waits for its end. Neither may throw.
  using Task = std::function<std::function<void()>()>;

  explicit LaunchQueue(const Compiler& compiler);

  // These are as TaskQueue's, and a ticket is finished when its work has ended. `program` is what
  // the task will launch, if anything.
  Ticket push_quietly(Task task, std::shared_ptr<const Program> program = nullptr);
  void wake() { starter_.wake(); }
  void run_here_or_wake(Ticket ticket, const std::function<bool()>& is_quick) {
    starter_.run_here_or_wake(ticket, is_quick);
  }
  Ticket last_pushed() const { return starter_.last_pushed(); }
  bool is_finished(Ticket ticket) const { return last_stage().is_finished(ticket); }
  bool is_idle() const { return is_finished(last_pushed()); }
  void wait(Ticket ticket, const InterruptCheck& check_interrupt = {}) const {
    last_stage().wait(ticket, check_interrupt);
  }

  // The rest is for the task that is being started.

  void wait_for_earlier_work() const;
  // Peers must never be sent what was computed from a bad index. So a program with collectives
  // waits for the verdicts of earlier ones, unless its members get those verdicts too.
  void wait_for_unshared_checks(const Program& program);
  // The next program with collectives among `members`, or null if that is not known yet.
  std::shared_ptr<const Program> next_among(const graph::Ints& members) const;

 private:
  const TaskQueue& last_stage() const { return finisher_ ? *finisher_ : starter_; }

  const Compiler& compiler_;
  mutable std::mutex mutex_;
  // Of the tasks that have not been started.
  std::deque<std::shared_ptr<const Program>> waiting_;
  // The last program with checks, by the members of its collectives.
  std::map<graph::Ints, Ticket> last_checks_;
  // It gets one task for each of the starter's, so their tickets are the same.
  std::optional<TaskQueue> finisher_;
  TaskQueue starter_{"xla-launch"};
};

}  // namespace lockstep::runtime
