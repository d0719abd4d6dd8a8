#include "runtime/task_queue.h"

#include <pthread.h>

#include <chrono>
#include <utility>

namespace lockstep::runtime {

TaskQueue::TaskQueue(const char* thread_name) : thread_([this] { serve(); }) {
  pthread_setname_np(thread_.native_handle(), thread_name);
}

TaskQueue::~TaskQueue() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  pushed_.notify_one();
  thread_.join();
}

TaskQueue::Ticket TaskQueue::push(std::function<void()> task) {
  const Ticket ticket = push_quietly(std::move(task));
  wake();
  return ticket;
}

TaskQueue::Ticket TaskQueue::push_quietly(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  return ++last_pushed_;
}

void TaskQueue::run_here_or_wake(Ticket ticket, const std::function<bool()>& is_quick) {
  std::unique_lock lock(mutex_);
  if (last_finished_ + 1 != ticket || last_finished_ + tasks_.size() != last_pushed_) {
    lock.unlock();
    wake();
    return;
  }
  std::function<void()> task = std::move(tasks_.front());
  tasks_.pop_front();
  is_lent_ = true;
  lock.unlock();
  if (is_quick()) std::exchange(task, nullptr)();
  lock.lock();
  is_lent_ = false;
  if (task) {
    tasks_.push_front(std::move(task));
  } else {
    ++last_finished_;
  }
  const bool has_more = !tasks_.empty();
  lock.unlock();
  if (has_more) wake();
  finished_.notify_all();
}

TaskQueue::Ticket TaskQueue::last_pushed() const {
  const std::scoped_lock lock(mutex_);
  return last_pushed_;
}

bool TaskQueue::is_finished(Ticket ticket) const {
  const std::scoped_lock lock(mutex_);
  return last_finished_ >= ticket;
}

void TaskQueue::wait(Ticket ticket, const InterruptCheck& check_interrupt) const {
  constexpr std::chrono::milliseconds kCheckInterval(100);
  std::unique_lock lock(mutex_);
  while (!finished_.wait_for(lock, kCheckInterval, [&] { return last_finished_ >= ticket; })) {
    lock.unlock();
    if (check_interrupt) check_interrupt();
    lock.lock();
  }
}

void TaskQueue::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    pushed_.wait(lock, [this] { return closing_ || (!tasks_.empty() && !is_lent_); });
    if (tasks_.empty()) return;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    task = nullptr;  // A finished task holds no memory.
    lock.lock();
    ++last_finished_;
    lock.unlock();
    finished_.notify_all();
    lock.lock();
  }
}

}  // namespace lockstep::runtime
