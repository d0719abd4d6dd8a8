// Runs programs on a device's launch thread, in pieces where a whole one cannot run.
#pragma once

#include "runtime/compiler.h"
#include "runtime/peers.h"

namespace lockstep::runtime {

class Runner {
 public:
  Runner(const Target& target, Compiler& compiler, Peers* peers)
      : target_(target), compiler_(compiler), peers_(peers) {}

  // The launch's tier must be ready.
  Outcome run(const std::shared_ptr<const Program>& program, const Launch& launch) noexcept;

  // Every member's `words`, end to end. Nothing checks that the members agree.
  std::vector<uint64_t> gather(const graph::Ints& members, std::span<const uint64_t> words);

 private:
  struct Prepared {
    std::shared_ptr<const Program> program;
    Launch launch;
  };

  Prepared prepare(std::span<const graph::Value> roots);
  Prepared prepare_alone(const graph::op::Collective& call, const graph::Value& operand);
  void compute(std::span<const graph::Value> values, Outcome& outcome);
  std::optional<Outcome> run_together(const std::shared_ptr<const Program>& program,
                                      const Launch& launch);
  Outcome run_call_by_call(const Program& program, const Launch& launch);
  Outcome salvage(const Program& program, const Launch& launch);

  const Target& target_;
  Compiler& compiler_;
  Peers* peers_;
};

}  // namespace lockstep::runtime
