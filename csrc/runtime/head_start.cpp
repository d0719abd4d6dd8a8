#include "runtime/head_start.h"

#include <condition_variable>

#include "runtime/diagnosis/metrics.h"
#include "runtime/diagnosis/spans.h"

namespace lockstep::runtime {

HeadStart::HeadStart(const Target& target, LaunchQueue& queue, Guess guess)
    : target_(target),
      queue_(queue),
      guess_(std::move(guess)),
      offered_(guess_.is_expected.size()) {}

void HeadStart::offer(size_t index, std::shared_ptr<graph::Data> contents) {
  {
    const std::scoped_lock lock(mutex_);
    offered_[index] = std::move(contents);
  }
  if (!wants_queue_ || halt_.stop_requested() || !queue_.is_idle()) return;
  wants_queue_ = false;
  has_begun_ = true;
  queue_.push_quietly([self = shared_from_this()] {
    self->advance();
    return [] {};
  });
  queue_.wake();
}

void HeadStart::hand_to(const Program& program, Launch& launch) {
  halt();
  if (!has_begun_) return;
  if (&program == guess_.program.get() && launch.tier == Tier::kEvaluated) {
    launch.resume = std::bind_front(&HeadStart::finish, shared_from_this());
  } else {
    metrics::count("HeadStartDropped");
  }
}

// It looks now and then, since waking it for each offer would slow the recording.
const void* HeadStart::argument(size_t index) {
  constexpr std::chrono::microseconds kBetweenLooks(200);
  constexpr int kMostLooks = 25;
  if (!guess_.is_expected[index]) return nullptr;
  std::unique_lock lock(mutex_);
  for (int looks = 0; !offered_[index]; ++looks) {
    if (halt_.stop_requested() || looks == kMostLooks) {
      wants_queue_ = true;
      return nullptr;
    }
    std::condition_variable_any().wait_for(lock, halt_.get_token(), kBetweenLooks,
                                           [] { return false; });
  }
  const Array& contents = array(offered_[index]);
  // A copy from another device may be queued behind this very run.
  const bool is_there = queue_.is_finished(contents.ticket) && !contents.failure.load();
  return is_there ? contents.memory.host_data() : nullptr;
}

const void* HeadStart::scalar(size_t index) {
  const std::optional<uint64_t>& bits = guess_.scalars[index];
  return bits ? &*bits : nullptr;
}

void HeadStart::advance() noexcept {
  try {
    const spans::Scope span(spans::Track::kDevice, target_.index, "xla::head start",
                            guess_.program->name());
    if (!run_) run_ = guess_.program->evaluator()->start_early(target_);
    run_->advance(*this, halt_.get_token());
  } catch (const std::exception&) {
    // If the guess was right, the launch meets the same error and reports it.
    run_ = nullptr;
  }
}

Executable::Results HeadStart::finish(std::span<Memory* const> arguments,
                                      std::span<const uint64_t> scalars) {
  const bool was_right = run_ && run_->fits(arguments, scalars);
  metrics::count(was_right ? "HeadStartKept" : "HeadStartDropped");
  if (was_right) return std::exchange(run_, nullptr)->finish(arguments, scalars);
  run_ = nullptr;
  return guess_.program->evaluator()->start(target_, arguments, scalars, 0);
}

}  // namespace lockstep::runtime
