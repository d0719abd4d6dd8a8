#include "runtime/job_queue.h"

#include <pthread.h>

#include <chrono>

namespace lockstep::runtime {

JobQueue::JobQueue(const char* thread_name) : thread_([this] { serve(); }) {
  pthread_setname_np(thread_.native_handle(), thread_name);
}

JobQueue::~JobQueue() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  pushed_.notify_one();
  thread_.join();
}

JobQueue::Ticket JobQueue::push(std::function<void()> job) {
  const Ticket ticket = push_quietly(std::move(job));
  wake();
  return ticket;
}

JobQueue::Ticket JobQueue::push_quietly(std::function<void()> job) {
  const std::scoped_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  return ++last_pushed_;
}

bool JobQueue::run_here_if_idle(const std::function<void()>& job) {
  std::unique_lock lock(mutex_);
  if (last_finished_ != last_pushed_) return false;
  ++last_pushed_;
  is_lent_ = true;
  lock.unlock();
  const auto finish = [&] {
    lock.lock();
    is_lent_ = false;
    ++last_finished_;
    if (!jobs_.empty()) pushed_.notify_one();
    finished_.notify_all();
  };
  try {
    job();
  } catch (...) {
    finish();
    throw;
  }
  finish();
  return true;
}

JobQueue::Ticket JobQueue::last_pushed() const {
  const std::scoped_lock lock(mutex_);
  return last_pushed_;
}

bool JobQueue::is_finished(Ticket ticket) const {
  const std::scoped_lock lock(mutex_);
  return last_finished_ >= ticket;
}

void JobQueue::wait(Ticket ticket, const InterruptCheck& check_interrupt) const {
  constexpr std::chrono::milliseconds kCheckInterval(100);
  std::unique_lock lock(mutex_);
  while (!finished_.wait_for(lock, kCheckInterval, [&] { return last_finished_ >= ticket; })) {
    lock.unlock();
    if (check_interrupt) check_interrupt();
    lock.lock();
  }
}

void JobQueue::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    pushed_.wait(lock, [this] { return closing_ || (!jobs_.empty() && !is_lent_); });
    if (jobs_.empty()) return;
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
    job = nullptr;  // A finished job holds no memory.
    lock.lock();
    ++last_finished_;
    lock.unlock();
    finished_.notify_all();
    lock.lock();
  }
}

}  // namespace lockstep::runtime
