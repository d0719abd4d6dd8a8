// Runs the beginning of a program while its step is still being recorded. The work is kept only if
// the launch brings the very arrays and scalars that it was done with, so a wrong guess changes
// no result.
#pragma once

#include "runtime/launch_queue.h"

namespace lockstep::runtime {

class HeadStart final : public std::enable_shared_from_this<HeadStart>, EarlyRun::Inputs {
 public:
  struct Guess {
    // It has an evaluator.
    std::shared_ptr<const Program> program;
    // For each argument, whether it will be offered.
    std::vector<bool> is_expected;
    std::vector<std::optional<uint64_t>> scalars;
  };

  HeadStart(const Target& target, LaunchQueue& queue, Guess guess);

  // These three are for the recording threads, one at a time. It takes the queue only while that is
  // idle.
  void offer(size_t index, std::shared_ptr<graph::Data> contents);
  // For good. The queue is free once the op at hand has ended.
  void halt() { halt_.request_stop(); }
  // Halts, and lets the launch go on from there if it is of the guessed program.
  void hand_to(const Program& program, Launch& launch);

 private:
  const void* argument(size_t index) override;
  const void* scalar(size_t index) override;
  void advance() noexcept;
  Executable::Results finish(std::span<Memory* const> arguments, std::span<const uint64_t> scalars);

  const Target& target_;
  LaunchQueue& queue_;
  const Guess guess_;
  std::stop_source halt_;
  std::atomic<bool> wants_queue_{true};
  bool has_begun_ = false;

  std::mutex mutex_;
  // Holding them keeps their addresses from standing for other contents.
  std::vector<std::shared_ptr<graph::Data>> offered_;

  // The launch thread's.
  std::unique_ptr<EarlyRun> run_;
};

}  // namespace lockstep::runtime
