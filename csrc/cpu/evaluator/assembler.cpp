#include "cpu/evaluator/assembler.h"

#include <algorithm>

namespace lockstep::cpu::evaluator {
namespace {

constexpr int32_t kNone = -1;
constexpr int32_t kInner = -2;

}  // namespace

Assembler::Assembler(const kernels::Loops& loops, Plan& plan)
    : loops_(loops),
      widen_(loops.convert(DType::kBF16, DType::kF32)),
      narrow_(loops.convert(DType::kF32, DType::kBF16)),
      plan_(plan),
      registers_(plan.fates.size(), kNone),
      last_users_(plan.fates.size()) {}

void Assembler::add(const graph::Record& record, kernels::Loop loop) {
  Operation operation{loop, record.first_result(), record.operands().size()};
  std::ranges::copy(record.operands(), operation.ids.begin());
  operation.fetches = record.op() == graph::Op::kElementwise &&
                      loop == loops_.transcendental(record.as<graph::op::Elementwise>().primitive);
  operations_.push_back(operation);
}

void Assembler::finish(Step& step) {
  compute_each_value_once();
  round_without_narrowing();
  add_leaves(step);
  add_instructions(step);
  const auto instructions = std::span(plan_.instructions).subspan(step.first_instruction);
  add_fetches(step, instructions);
  link(instructions);
  operations_.clear();
}

void Assembler::compute_each_value_once() {
  for (auto each = operations_.begin(); each + 1 < operations_.end();) {
    const auto first = std::find_if(operations_.begin(), each, [&](const Operation& earlier) {
      return earlier.loop == each->loop && earlier.ids == each->ids;
    });
    if (first == each) {
      ++each;
      continue;
    }
    for (Operation& later : std::span(each, operations_.end()))
      std::ranges::replace(later.operands(), each->result, first->result);
    each = operations_.erase(each);
  }
}

void Assembler::round_without_narrowing() {
  for (auto each = operations_.begin(); each != operations_.end();) {
    const auto uses = [&](Operation& later) {
      return std::ranges::count(later.operands(), each->result) > 0;
    };
    const auto end = operations_.end();
    const auto user = each->loop == narrow_ ? std::find_if(each, end, uses) : end;
    if (user == end || user->loop != widen_ || std::any_of(user + 1, end, uses)) {
      ++each;
      continue;
    }
    user->loop = loops_.round_to_bfloat16;
    user->ids[0] = each->ids[0];
    each = operations_.erase(each);
  }
}

void Assembler::add_leaves(Step& step) {
  const auto note_size = [&](int32_t id) {
    step.widest_bytes = std::max(step.widest_bytes, bytes_of(id));
  };
  for (Operation& operation : operations_) {
    registers_[operation.result] = kInner;
    note_size(operation.result);
    for (const int32_t operand : operation.operands()) {
      last_users_[operand] = &operation;
      if (registers_[operand] != kNone) continue;
      registers_[operand] = step.register_count++;
      plan_.inputs.push_back({operand});
      note_size(operand);
    }
  }
}

void Assembler::add_instructions(Step& step) {
  const int32_t leaf_count = step.register_count;
  std::array<uint8_t, kMostFused> free{};
  auto free_end = free.begin();
  for (Operation& operation : operations_) {
    // Never an operand's, whose elements may have another size. The last one's is its alone, since
    // that may be the memory of the formula's result.
    const bool is_new = free_end == free.begin() || &operation == &operations_.back();
    const uint8_t result = is_new ? step.register_count++ : *--free_end;
    Instruction instruction{operation.loop, {}, result};
    instruction.result_bytes = bytes_of(operation.result);
    std::ranges::transform(operation.operands(), instruction.operand_bytes.begin(),
                           [&](int32_t operand) { return bytes_of(operand); });
    std::ranges::transform(operation.operands(), instruction.operands.begin(),
                           [&](int32_t operand) { return registers_[operand]; });
    plan_.instructions.push_back(instruction);
    for (const int32_t operand : operation.operands()) {
      if (registers_[operand] >= leaf_count && last_users_[operand] == &operation)
        *free_end++ = std::exchange(registers_[operand], kNone);
    }
    registers_[operation.result] = result;
  }
  registers_[operations_.back().result] = kNone;
  for (const Input& leaf : std::span(plan_.inputs).subspan(step.first_input))
    registers_[leaf.id] = kNone;
  step.instruction_count = operations_.size();
}

void Assembler::add_fetches(Step& step, std::span<Instruction> instructions) const {
  for (size_t i = 0; i < instructions.size(); ++i) {
    for (size_t place = 1; operations_[i].fetches && place <= 2; ++place) {
      instructions[i].operands[place] = step.register_count + step.fetched_count++;
      instructions[i].operand_bytes[place] = sizeof(float);
    }
  }
}

void Assembler::link(std::span<Instruction> instructions) {
  constexpr int64_t kFewestElements = 1024;
  if (instructions.size() < 2 ||
      plan_.fates[operations_.back().result].shape.size() < kFewestElements)
    return;
  // Most of them must gain, since the other loops are slower on short pieces.
  const auto gains = [&](const Operation& operation) {
    return operation.fetches || loops_.links_of(operation.loop) != nullptr;
  };
  if (2 * std::ranges::count_if(operations_, gains) <= std::ssize(operations_)) return;
  bool is_last_held = false;
  for (size_t i = 0; i < instructions.size(); ++i) {
    Instruction& instruction = instructions[i];
    const std::span operands = operations_[i].operands();
    const kernels::Links* const links = loops_.links_of(instruction.loop);
    instruction.link = links != nullptr ? links->back() : loops_.link_through_loop;
    if (std::exchange(is_last_held, links != nullptr) && links != nullptr) {
      const int32_t held = operations_[i - 1].result;
      const auto place = std::ranges::find(operands, held);
      if (place == operands.end()) continue;
      instruction.link = (*links)[place - operands.begin()];
      instructions[i - 1].is_stored =
          last_users_[held] != &operations_[i] || std::ranges::count(operands, held) > 1;
    }
  }
  instructions.back().is_last = true;
}

}  // namespace lockstep::cpu::evaluator
