// An evaluation that gets its leaves as it comes to need them, and may never be finished.
#pragma once

#include "cpu/evaluator/evaluation.h"

namespace lockstep::cpu::evaluator {

class EarlyEvaluation final : public runtime::EarlyRun {
 public:
  EarlyEvaluation(const Processor& processor, const Plan& plan, std::span<const Stretch> stretches,
                  const runtime::Platform& platform);

  void advance(Inputs& inputs, const std::stop_token& halt) override;
  bool fits(std::span<runtime::Memory* const> arguments,
            std::span<const uint64_t> scalars) const override;
  runtime::Executable::Results finish(std::span<runtime::Memory* const> arguments,
                                      std::span<const uint64_t> scalars) override;

 private:
  struct Leaf {
    graph::Record record;
    // Among the arguments, or the scalars.
    size_t index;
    const void* data = nullptr;
    bool is_bound = false;
    // Stands for a donated argument's until the finish, and so keeps that from seeming spare.
    std::shared_ptr<Block> block;
  };

  bool find_leaves(const Step& step, Inputs& inputs);
  void bind_leaves(const Step& step);
  bool can_afford(const Step& step);

  const Plan& plan_;
  Evaluation evaluation_;
  std::vector<Leaf> leaves_;
  // For each result, null unless it is a leaf.
  std::vector<Leaf*> leaf_of_;
  // Donated arguments are neither overwritten nor freed yet, which may cost this much more memory.
  int64_t affordable_bytes_;
};

}  // namespace lockstep::cpu::evaluator
