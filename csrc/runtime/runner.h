// Runs programs on a device's launch thread, in pieces where a whole one cannot run.
#pragma once

#include "runtime/launch_queue.h"
#include "runtime/peers.h"

namespace lockstep::runtime {

class Runner {
 public:
  Runner(const Target& target, Compiler& compiler, LaunchQueue& queue, std::shared_ptr<Peers> peers)
      : target_(target), compiler_(compiler), queue_(queue), peers_(std::move(peers)) {}

  // The launch's tier must be ready. The result may outlive the runner.
  Finish start(const std::shared_ptr<const Program>& program, const Launch& launch) noexcept;

  // The result waits for every member's `words`, and returns them end to end. Nothing checks that
  // the members agree.
  using Gathering = std::function<std::vector<uint64_t>()>;
  Gathering start_gather(const graph::Ints& members, std::span<const uint64_t> words);

  // What the next meeting of `members` will be for, or null if that is not known.
  std::shared_ptr<const Program> next_among(const graph::Ints& members) const {
    return is_splitting_ ? nullptr : queue_.next_among(members);
  }

 private:
  struct Prepared {
    std::shared_ptr<const Program> program;
    Launch launch;
  };

  Prepared prepare(std::span<const graph::Value> roots);
  Prepared prepare_alone(const graph::op::Collective& call, const graph::Value& operand);
  void compute(std::span<const graph::Value> values, Outcome& outcome);
  Finish start_together(const std::shared_ptr<const Program>& program, const Launch& launch);
  Outcome run_call_by_call(const Program& program, const Launch& launch);
  Outcome salvage(const Program& program, const Launch& launch);

  const Target& target_;
  Compiler& compiler_;
  LaunchQueue& queue_;
  std::shared_ptr<Peers> peers_;
  bool is_splitting_ = false;
};

}  // namespace lockstep::runtime
