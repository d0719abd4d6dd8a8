#include "runtime/launch_queue.h"

namespace lockstep::runtime {

LaunchQueue::LaunchQueue(const Compiler& compiler) : compiler_(compiler) {
  const Platform& platform = compiler.platform();
  // A pretended launch counts the arrays that are held, which must not include the last one's.
  if (platform.queues_launches() && !platform.settings().pretence) finisher_.emplace("xla-finish");
}

LaunchQueue::Ticket LaunchQueue::push_quietly(Task task, std::shared_ptr<const Program> program) {
  if (!finisher_) return starter_.push_quietly([task = std::move(task)] { task()(); });
  const std::scoped_lock lock(mutex_);
  waiting_.push_back(std::move(program));
  return starter_.push_quietly([this, task = std::move(task)]() mutable {
    {
      const std::scoped_lock popping(mutex_);
      waiting_.pop_front();
    }
    // A finished ticket holds no memory, so the task goes first.
    std::function<void()> finish = std::exchange(task, nullptr)();
    finisher_->push(std::move(finish));
  });
}

void LaunchQueue::wait_for_earlier_work() const {
  if (finisher_) finisher_->wait(finisher_->last_pushed());
}

void LaunchQueue::wait_for_unshared_checks(const Program& program) {
  if (!finisher_) return;
  const std::optional<FirstCall>& call = program.first_call();
  const graph::Ints members = call ? call->members : graph::Ints();
  for (const auto& [others, ticket] : last_checks_) {
    if (call && others != members) finisher_->wait(ticket);
  }
  if (program.has_checks()) last_checks_[members] = finisher_->last_pushed() + 1;
}

std::shared_ptr<const Program> LaunchQueue::next_among(const graph::Ints& members) const {
  const std::scoped_lock lock(mutex_);
  for (const std::shared_ptr<const Program>& program : waiting_) {
    if (!program) continue;
    if (!compiler_.has_compiled(*program)) break;
    if (const auto& call = program->first_call(); call && call->members == members) return program;
  }
  return nullptr;
}

}  // namespace lockstep::runtime
