#include "cpu/evaluator/crew.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <vector>

namespace lockstep::cpu::evaluator {

// Each thread starts on a run of tasks of its own, whose data the last pass may have left in its
// cache, and then helps with the others'.
class Crew::Job {
 public:
  Job(int64_t seats, int64_t count, const std::function<void(int64_t)>& task)
      : runs_(seats), task_(task) {
    for (int64_t seat = 0; seat < seats; ++seat) {
      runs_[seat].next.store(count * seat / seats, std::memory_order_relaxed);
      runs_[seat].end = count * (seat + 1) / seats;
    }
  }

  void work(int64_t seat) noexcept {
    const int64_t seats = std::ssize(runs_);
    if (seat >= seats) return;
    try {
      for (int64_t i = 0; i < seats; ++i) {
        Run& run = runs_[(seat + i) % seats];
        while (run.next < run.end) {
          if (const int64_t index = run.next++; index < run.end) task_(index);
        }
      }
    } catch (...) {
      if (!has_failed_.test_and_set()) error_ = std::current_exception();
    }
  }

  void throw_if_failed() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end = 0;
  };

  std::vector<Run> runs_;
  const std::function<void(int64_t)>& task_;
  std::atomic_flag has_failed_;
  std::exception_ptr error_;
};

void Crew::run(int64_t count, const std::function<void(int64_t)>& task) {
  Job job(std::min(size_, count), count, task);
  job_ = &job;
  announce();
  job.work(0);
  job_ = nullptr;
  while (visitors_ > 0) std::this_thread::yield();
  job.throw_if_failed();
}

void Crew::dismiss() {
  is_dismissed_ = true;
  announce();
}

void Crew::announce() {
  {
    const std::scoped_lock lock(mutex_);
    ++news_;
  }
  announced_.notify_all();
}

void Crew::serve(int64_t seat) {
  // Longer than most serial stretches of a program.
  constexpr std::chrono::microseconds kStaysAwake(500);
  for (int64_t seen = news_; !is_dismissed_; seen = news_) {
    ++visitors_;
    if (Job* job = job_) job->work(seat);
    --visitors_;
    const auto bedtime = std::chrono::steady_clock::now() + kStaysAwake;
    while (news_ == seen && std::chrono::steady_clock::now() < bedtime) std::this_thread::yield();
    if (news_ != seen) continue;
    std::unique_lock lock(mutex_);
    announced_.wait(lock, [&] { return news_ != seen; });
  }
}

}  // namespace lockstep::cpu::evaluator
