#include "cpu/evaluator/compiled_losses.h"

#include <numeric>

namespace lockstep::cpu::evaluator {
namespace {

using graph::Op;

// In seconds. Only their orders of magnitude matter.
constexpr double kCallOfTheCLibrary = 5e-9;
constexpr double kElementOfAnInstruction = 1e-10;
constexpr double kByteOfANewPage = 3e-10;

// XLA has no vector code for these, or for what it expands them into.
bool is_taken_one_by_one(const graph::Record& record) {
  if (record.op() != Op::kElementwise || !is_float(record.shape().dtype())) return false;
  using enum graph::Primitive;
  const graph::Primitive primitive = record.as<graph::op::Elementwise>().primitive;
  if (is_special(primitive)) return primitive != kErf && primitive != kErfc;
  return std::ranges::count(std::array{kAtan2, kCos, kLog1p, kRemainder, kSin}, primitive) > 0;
}

double lost_in_functions(const graph::Key& key) {
  int64_t elements = 0;
  for (const graph::Record& record : graph::records_of(key))
    elements += is_taken_one_by_one(record) ? record.shape().size() : 0;
  return static_cast<double>(elements) * kCallOfTheCLibrary;
}

// XLA computes a formula within each of its readers, and without vectors in one that reads it out
// of order. It also keeps the casts between ops on 16 bits.
double lost_in_formulas(const Plan& plan) {
  constexpr int64_t kLanes = 8;
  // By result: that which it is a view of, and how many elements of it would be computed.
  std::vector<int32_t> viewed(plan.fates.size());
  std::iota(viewed.begin(), viewed.end(), 0);
  std::vector<int64_t> computed(plan.fates.size());
  for (const Step& step : plan.steps) {
    const Op kind = step.record.op();
    const std::span<const Input> inputs = plan.inputs_of(step);
    if (inputs.empty()) continue;
    const int32_t first = viewed[inputs.front().id];
    if (kind == Op::kGather || kind == Op::kReverse || kind == Op::kStrided)
      computed[first] += kLanes * step.record.shape().size();
    if (is_view(kind)) {
      viewed[step.record.first_result()] = first;
      continue;
    }
    for (const Input& input : inputs) {
      const int32_t source = viewed[input.id];
      computed[source] +=
          std::min(plan.fates[input.id].shape.size(), plan.fates[source].shape.size());
    }
  }
  double instructions = 0;
  for (const Step& step : plan.steps) {
    if (!step.has_formula() || step.record.op() == Op::kReduce) continue;
    const graph::Shape shape = step.record.shape();
    const int64_t again = std::max<int64_t>(computed[step.record.first_result()] - shape.size(), 0);
    const bool is_narrow = is_float(shape.dtype()) && byte_size(shape.dtype()) == 2;
    instructions +=
        static_cast<double>(again + (is_narrow ? shape.size() : 0)) * step.instruction_count;
  }
  return instructions * kElementOfAnInstruction;
}

// The plugin's threads get a block of temporaries that their arenas cannot hold from the system,
// in every run.
double lost_in_page_faults(const Plan& plan) {
  constexpr int64_t kArenaBytes = 64 << 20;
  return plan.peak_bytes > kArenaBytes ? static_cast<double>(plan.peak_bytes) * kByteOfANewPage : 0;
}

}  // namespace

double lost_by_compiling(const graph::Key& key, const Plan& plan) {
  return lost_in_functions(key) + lost_in_formulas(plan) + lost_in_page_faults(plan);
}

}  // namespace lockstep::cpu::evaluator
