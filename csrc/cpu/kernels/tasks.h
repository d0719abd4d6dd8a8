// The tasks of one Caller::parallel_for, for whichever threads come to take them.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <vector>

namespace lockstep::cpu::kernels {

// Each seat starts on a run of tasks of its own, whose data the last pass may have left in its
// cache, and then helps with the others'.
class Tasks {
 public:
  Tasks(int64_t seats, int64_t count, const std::function<void(int64_t)>& task);

  // A thread that comes too late finds none left, and never touches `task`.
  void work(int64_t seat) noexcept;
  // For a thread that has worked, and so waits only for tasks that have begun. Throws the first
  // exception of one.
  void finish() const;

 private:
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end = 0;
  };

  std::vector<Run> runs_;
  const std::function<void(int64_t)>& task_;
  std::atomic<int64_t> unfinished_;
  std::atomic_flag has_failed_;
  std::exception_ptr error_;
};

}  // namespace lockstep::cpu::kernels
