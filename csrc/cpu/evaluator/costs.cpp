#include "cpu/evaluator/costs.h"

#include <algorithm>
#include <cmath>

#include "cpu/evaluator/compiled_losses.h"
#include "cpu/evaluator/stretches.h"
#include "cpu/kernels/vectorised.h"

namespace lockstep::cpu::evaluator {
namespace {

using graph::Op;

// In seconds on one core. Only their orders of magnitude matter.
constexpr double kStep = 2e-7;
constexpr double kElementOfAPass = 2e-10;
constexpr double kElementOfAKernel = 1e-9;
constexpr double kTermOfAProduct = 2e-11;
constexpr double kCompileOfANode = 2e-3;
constexpr double kCompileOfAProgram = 2e-2;
// What compiled code saves for each byte that a fused node passes on, and loses in a reduction.
constexpr double kSavedByFusing = 1e-11;
constexpr double kLostForATerm = 1e-10;
// The share of that saving which a chain has made already.
constexpr double kSavedByChaining = 0.6;
// A compiled program's least time, for each node and in all.
constexpr double kCompiledNode = 5e-7;
constexpr double kCompiledProgram = 1e-4;
// The share of a run that it loses to copies between layouts, and to arrays that have left the
// cache.
constexpr double kLostByCompiled = 0.05;

template <class T>
int64_t bytes_of(const std::vector<T>& items) {
  return static_cast<int64_t>(items.capacity() * sizeof(T));
}

// The input whose memory that result takes over when it can, if any.
const Input* origin_of(const Plan& plan, const Step& step, int32_t result) {
  const std::span<const Input> inputs = plan.inputs_of(step);
  const graph::Record& record = step.record;
  if (is_view(record.op())) return inputs.empty() ? nullptr : inputs.data();
  const auto gives_way = [&](const Input& input) {
    return input.is_last_use && plan.fates[input.id].shape == record.shape(result);
  };
  if (record.op() == Op::kCustomCall) {
    const auto [target, in_place, parameters] = record.as<graph::op::CustomCall>();
    if (!kernels::may_overwrite_operand(target))
      return result < in_place && gives_way(inputs[result]) ? &inputs[result] : nullptr;
  } else if (!step.has_formula() && !is_update(record.op())) {
    return nullptr;
  }
  const auto found = std::ranges::find_if(inputs, gives_way);
  return found == inputs.end() ? nullptr : &*found;
}

// Lockstep's own passes can be kept to one, whatever their size. The library shares out large ones,
// and a long message is handed to another thread.
bool stays_on_one_thread(const Processor& processor, const Step& step, int64_t largest) {
  const Op kind = step.record.op();
  const bool is_small = 2 * largest < kernels::kGrainOfSleepers;
  if (needs_library_threads(processor, step.record))
    return is_small && kind != Op::kDot && kind != Op::kCustomCall;
  return is_small || !(step.record.has_effect() || step.is_rare_function());
}

}  // namespace

runtime::Evaluator::Estimate estimate(const graph::Key& key, const Plan& plan,
                                      const Processor& processor) {
  double work = 0;
  double saving = -kCompiledProgram;
  bool is_plain = true;
  int effects = 0;
  for (const Step& step : plan.steps) {
    const graph::Record& record = step.record;
    if (is_view(record.op())) continue;
    // These two pass over only a part of their first operand.
    const std::span<const Input> inputs = plan.inputs_of(step);
    const bool is_in_place = is_update(record.op()) && inputs.front().is_last_use;
    int64_t largest = is_in_place ? 0 : record.shape().size();
    int64_t elements = largest;
    for (const Input& input : inputs.subspan(is_in_place || record.op() == Op::kGather ? 1 : 0)) {
      elements += plan.fates[input.id].shape.size();
      largest = std::max(largest, plan.fates[input.id].shape.size());
    }
    const bool is_kernel = record.op() == Op::kCustomCall;
    work += static_cast<double>((2 * elements) + (largest * step.instruction_count)) / 2 *
            (is_kernel ? kElementOfAKernel : kElementOfAPass);
    if (record.op() == Op::kDot) {
      const graph::Shape left = plan.fates[record.operands().front()].shape;
      const auto depth = static_cast<double>(left.dims()[record.as<graph::op::Dot>().left_dim]);
      work += static_cast<double>(record.shape().size()) * depth * kTermOfAProduct;
    }
    if (record.op() == Op::kReduce) {
      saving -= static_cast<double>(largest) * kLostForATerm;
    } else if (step.has_formula()) {
      const auto held =
          std::ranges::count(plan.formula_of(step).instructions, false, &Instruction::is_stored);
      const double passed_on =
          step.instruction_count - 1 - (static_cast<double>(held) * kSavedByChaining);
      saving += static_cast<double>(largest * step.widest_bytes) * passed_on * kSavedByFusing;
    }
    effects += is_kernel && record.has_effect() ? 1 : 0;
    is_plain &= stays_on_one_thread(processor, step, largest);
  }
  const auto nodes = static_cast<double>(plan.steps.size() + plan.instructions.size());
  const double run = work + (static_cast<double>(plan.steps.size()) * kStep);
  saving -= (nodes * kCompiledNode) + (run * kLostByCompiled);
  const bool gains = saving > 0 && saving > lost_by_compiling(key, plan);
  int64_t held_bytes = bytes_of(plan.steps) + bytes_of(plan.inputs) + bytes_of(plan.instructions) +
                       bytes_of(plan.fates) + bytes_of(plan.parts);
  for (const graph::Key& words : plan.added_words) held_bytes += bytes_of(words);
  return {.run_seconds = run,
          .compile_seconds = gains ? kCompileOfAProgram + (nodes * kCompileOfANode) : INFINITY,
          .is_brief = is_plain && effects <= 1 && run < kCompiledProgram,
          .held_bytes = held_bytes};
}

Peak find_peak(const Plan& plan) {
  struct Allocation {
    int64_t bytes = 0;
    int32_t holders = 0;
  };
  // Each is numbered as the result that it was made for.
  std::vector<Allocation> allocations(plan.fates.size());
  std::vector<int32_t> held(plan.fates.size());
  int64_t now = 0;
  Peak peak;
  const auto release = [&](int32_t id) {
    if (Allocation& allocation = allocations[held[id]]; --allocation.holders == 0)
      now -= allocation.bytes;
  };
  // An update that is a view of its target lets go of that.
  const auto copied_out = [&](const Step& step) {
    const std::span<const Input> inputs = plan.inputs_of(step);
    return static_cast<int32_t>(step.record.op() == Op::kDynamicUpdateSlice &&
                                inputs[1].is_last_use && held[inputs[0].id] == held[inputs[1].id]);
  };
  for (const Step& step : plan.steps) {
    const graph::Record& record = step.record;
    const bool views = is_view(record.op());
    for (int32_t i = 0; i < record.result_count(); ++i) {
      const int32_t id = record.first_result() + i;
      const int64_t bytes = record.shape(i).bytes();
      const Input* origin = origin_of(plan, step, i);
      const Allocation* reused = origin != nullptr ? &allocations[held[origin->id]] : nullptr;
      const bool needs_its_own = !views || (plan.fates[id].is_output && record.op() != Op::kData);
      const bool shares =
          reused != nullptr &&
          (!needs_its_own || (reused->holders == 1 + copied_out(step) && reused->bytes == bytes));
      held[id] = shares ? held[origin->id] : id;
      ++allocations[held[id]].holders;
      if (shares) continue;
      if (needs_its_own || (record.op() == Op::kData && record.is_flagged()))
        allocations[id].bytes = bytes;
      if (needs_its_own) now += bytes;
    }
    if (now > peak.bytes) peak = {now, record.first_result()};
    for (const Input& input : plan.inputs_of(step)) {
      if (input.is_last_use) release(input.id);
    }
    for (int32_t i = 0; i < record.result_count(); ++i) {
      if (!plan.fates[record.first_result() + i].is_needed) release(record.first_result() + i);
    }
  }
  return peak;
}

}  // namespace lockstep::cpu::evaluator
