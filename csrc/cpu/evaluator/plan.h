// The steps in which a key is evaluated. Making them takes about as long as reading the key, so a
// pass rewrites the graph only where its values are large.
#pragma once

#include "cpu/evaluator/formula.h"
#include "graph/key.h"

namespace lockstep::cpu::evaluator {

// A value of this size is worth work on the plan.
inline constexpr int64_t kLargeBytes = 1 << 18;

struct Input {
  // The number of a result in the key.
  int32_t id;
  bool is_last_use = false;
};

// One record, and the elementwise ones that are fused into it.
struct Step {
  // Whether its inputs are the leaves of a formula. Else they are the record's operands, with the
  // parts of a join of indices in its place.
  bool has_formula() const { return register_count > 0; }
  // It is elementwise, but has no loop.
  bool is_rare_function() const { return record.op() == graph::Op::kElementwise && !has_formula(); }

  graph::Record record;
  int32_t first_input;
  int32_t first_instruction;
  int32_t input_count = 0;
  // The formulas that a join computes in its own memory. Their leaves stand for them in its inputs.
  int32_t first_part = 0;
  uint8_t part_count = 0;
  uint8_t instruction_count = 0;
  uint8_t register_count = 0;
  uint8_t widest_bytes = 0;
  uint8_t fetched_count = 0;
};

// What the plan knows of a result.
struct Fate {
  static Fate before_planning(graph::Shape shape, bool is_output) {
    return {shape, is_output, is_output, is_output};
  }

  graph::Shape shape;
  bool is_output = false;
  bool is_needed = false;
  bool is_wanted_row_major = false;
};

struct Plan {
  // Nothing, if the key has a node that only the compiler knows. It must outlive the plan.
  static std::optional<Plan> of(const graph::Key& key, std::span<const uint64_t> births,
                                const kernels::Loops& loops);

  std::span<const Input> inputs_of(const Step& step) const {
    return std::span(inputs).subspan(step.first_input, step.input_count);
  }
  std::span<const Step> parts_of(const Step& step) const {
    return std::span(parts).subspan(step.first_part, step.part_count);
  }
  Formula formula_of(const Step& step) const {
    return {std::span(instructions).subspan(step.first_instruction, step.instruction_count),
            step.register_count, step.widest_bytes, step.fetched_count};
  }

  // The steps of the arguments and the scalars, which come first, each kind in the key's order.
  std::span<const Step> leaves() const;

  // The record, taking `change(id)` for each operand. key.h has the layout of its words.
  template <class Change>
  graph::Record with_operands(const graph::Record& record, const Change& change) {
    graph::Ints operands;
    for (const int64_t operand : record.operands()) operands.push_back(change(operand));
    if (std::ranges::equal(operands, record.operands())) return record;
    graph::Key words{static_cast<int64_t>(record.op()), std::ssize(operands)};
    words.insert(words.end(), operands.begin(), operands.end());
    words.insert(words.end(), std::to_address(record.operands().end()), record.end());
    return {added_words.emplace_back(std::move(words)).data(), record.first_result()};
  }

  // Appends one with those attributes' words. Returns its one result, which is new unless it is
  // `replaced`'s.
  int32_t add_record(std::vector<graph::Record>& records, graph::Op op, IntSpan words,
                     graph::Shape shape, IntSpan operands, const graph::Record* replaced = nullptr);

  std::vector<Step> steps;
  std::vector<Step> parts;
  std::vector<Input> inputs;
  std::vector<Instruction> instructions;
  std::vector<Fate> fates;
  // Those of the records that are not in the key.
  std::vector<graph::Key> added_words;
  int64_t peak_bytes = 0;
};

// Null unless the record is elementwise, and can be a part of a formula.
kernels::Loop loop_of(const graph::Record& record, const Plan& plan, const kernels::Loops& loops);

// Whether its result is its first operand's memory, or needs none.
bool is_view(graph::Op op);
// Whether it changes a part of its first operand, in that one's memory if it can.
inline bool is_update(graph::Op op) {
  return op == graph::Op::kScatter || op == graph::Op::kDynamicUpdateSlice;
}

}  // namespace lockstep::cpu::evaluator
