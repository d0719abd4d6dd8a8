// Shares out one pass after another among threads that stay together.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <stop_token>

#include "cpu/kernels/tasks.h"

namespace lockstep::cpu::evaluator {

// A region of OpenMP for each pass would cost tens of microseconds: its threads sleep between
// regions once the user's thread has a team too, and each region waits for all of them.
class Crew {
 public:
  // If `last_joins` can be stopped, the last seat sleeps until then. It may join in mid-pass.
  explicit Crew(int64_t size, std::stop_token last_joins = {})
      : size_(size), last_joins_(std::move(last_joins)) {}

  int64_t size() const { return size_; }

  // These two are for the thread in seat 0. `run` calls `task(i)` for each i below `count`, and
  // throws a task's exception.
  void run(int64_t count, const std::function<void(int64_t)>& task);
  void dismiss();

  // For the threads in the other seats. It returns once they are dismissed.
  void serve(int64_t seat);

 private:
  void announce();

  int64_t size_;
  std::stop_token last_joins_;
  std::mutex mutex_;
  std::condition_variable announced_;
  std::condition_variable_any dismissed_;
  std::atomic<int64_t> news_;
  std::atomic<kernels::Tasks*> job_;
  std::atomic<bool> is_dismissed_;
  // A thread counts itself before it looks for the job, which therefore outlives its visit.
  std::atomic<int> visitors_;
};

}  // namespace lockstep::cpu::evaluator
