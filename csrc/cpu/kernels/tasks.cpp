#include "cpu/kernels/tasks.h"

#include <thread>

namespace lockstep::cpu::kernels {

Tasks::Tasks(int64_t seats, int64_t count, const std::function<void(int64_t)>& task)
    : runs_(seats), task_(task), unfinished_(count) {
  for (int64_t seat = 0; seat < seats; ++seat) {
    runs_[seat].next.store(count * seat / seats, std::memory_order_relaxed);
    runs_[seat].end = count * (seat + 1) / seats;
  }
}

void Tasks::work(int64_t seat) noexcept {
  const int64_t seats = std::ssize(runs_);
  if (seat >= seats) return;
  int64_t done = 0;
  for (int64_t i = 0; i < seats; ++i) {
    Run& run = runs_[(seat + i) % seats];
    while (run.next < run.end) {
      const int64_t index = run.next++;
      if (index >= run.end) break;
      try {
        task_(index);
      } catch (...) {
        if (!has_failed_.test_and_set()) error_ = std::current_exception();
      }
      ++done;
    }
  }
  unfinished_ -= done;
}

void Tasks::finish() const {
  while (unfinished_ > 0) std::this_thread::yield();
  if (error_) std::rethrow_exception(error_);
}

}  // namespace lockstep::cpu::kernels
