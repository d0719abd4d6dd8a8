#include "cpu/evaluator/crew.h"

#include <algorithm>
#include <chrono>
#include <thread>

namespace lockstep::cpu::evaluator {

void Crew::run(int64_t count, const std::function<void(int64_t)>& task) {
  kernels::Tasks job(std::min(size_, count), count, task);
  job_ = &job;
  announce();
  job.work(0);
  job_ = nullptr;
  while (visitors_ > 0) std::this_thread::yield();
  job.finish();
}

void Crew::dismiss() {
  is_dismissed_ = true;
  announce();
  dismissed_.notify_all();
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
  if (seat == size_ - 1 && last_joins_.stop_possible()) {
    std::unique_lock lock(mutex_);
    dismissed_.wait(lock, last_joins_, [&] { return is_dismissed_.load(); });
  }
  for (int64_t seen = news_; !is_dismissed_; seen = news_) {
    ++visitors_;
    if (kernels::Tasks* job = job_) job->work(seat);
    --visitors_;
    const auto bedtime = std::chrono::steady_clock::now() + kStaysAwake;
    while (news_ == seen && std::chrono::steady_clock::now() < bedtime) std::this_thread::yield();
    if (news_ != seen) continue;
    std::unique_lock lock(mutex_);
    announced_.wait(lock, [&] { return news_ != seen; });
  }
}

}  // namespace lockstep::cpu::evaluator
