// Turns the elementwise records of one step into the instructions of a formula.
#pragma once

#include "cpu/evaluator/plan.h"

namespace lockstep::cpu::evaluator {

// So that a formula's registers can be numbered in a byte, and fit the cache.
inline constexpr int32_t kMostFused = 48;

class Assembler {
 public:
  Assembler(const kernels::Loops& loops, Plan& plan);

  // In the order of their births. Only the last has a use outside the formula.
  void add(const graph::Record& record, kernels::Loop loop);
  // Adds their leaves to the plan's inputs, and is then ready for the next step.
  void finish(Step& step);

 private:
  struct Operation {
    std::span<int32_t> operands() { return std::span(ids).first(operand_count); }

    kernels::Loop loop;
    int32_t result;
    size_t operand_count;
    std::array<int32_t, 3> ids;
    bool fetches = false;
  };

  uint8_t bytes_of(int32_t id) const { return byte_size(plan_.fates[id].shape.dtype()); }
  // These two spare most of the casts that surround each op on bf16, and the first the repeats
  // that inlining makes.
  void compute_each_value_once();
  void round_without_narrowing();
  void add_leaves(Step& step);
  void add_instructions(Step& step);
  void add_fetches(Step& step, std::span<Instruction> instructions) const;
  // Makes a chain of them, if that repays.
  void link(std::span<Instruction> instructions);

  const kernels::Loops& loops_;
  const kernels::Loop widen_;
  const kernels::Loop narrow_;
  Plan& plan_;
  std::vector<Operation> operations_;
  // For each result, its register in the formula at hand, and the last operation that uses it.
  std::vector<int32_t> registers_;
  std::vector<const Operation*> last_users_;
};

}  // namespace lockstep::cpu::evaluator
