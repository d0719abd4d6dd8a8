// A thread that runs tasks in the order they were pushed.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

namespace lockstep::runtime {

// Called now and then by a waiting thread, with no lock held. It throws to end the wait.
using InterruptCheck = std::function<void()>;

class TaskQueue {
 public:
  // Tasks are numbered from 1, so ticket 0 is always finished.
  using Ticket = uint64_t;

  explicit TaskQueue(const char* thread_name);
  TaskQueue(const TaskQueue&) = delete;
  TaskQueue& operator=(const TaskQueue&) = delete;
  // Runs what is left first.
  ~TaskQueue();

  // Never blocks. The task must not throw.
  Ticket push(std::function<void()> task);
  // The same in two halves, for a caller that holds a lock which the task needs. On a shared core
  // the woken thread would take over, only to block and hand the core back.
  Ticket push_quietly(std::function<void()> task);
  void wake() { pushed_.notify_one(); }
  // In place of `wake`: runs that task on this thread if no other is before it, and `is_quick`.
  // That is asked only when the task is next and has not started, and must not throw.
  void run_here_or_wake(Ticket ticket, const std::function<bool()>& is_quick);

  Ticket last_pushed() const;
  bool is_finished(Ticket ticket) const;
  void wait(Ticket ticket, const InterruptCheck& check_interrupt = {}) const;

 private:
  void serve();

  mutable std::mutex mutex_;
  std::condition_variable pushed_;
  mutable std::condition_variable finished_;
  std::deque<std::function<void()>> tasks_;
  Ticket last_pushed_ = 0;
  Ticket last_finished_ = 0;
  bool is_lent_ = false;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace lockstep::runtime
