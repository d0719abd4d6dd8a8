#include "cpu/evaluator/stretches.h"

#include <algorithm>

namespace lockstep::cpu::evaluator {
namespace {

bool has_much_work(const Plan& plan, std::span<const Step> steps) {
  constexpr int64_t kFewestElements = 4 * kernels::kGrainOfSleepers;
  int64_t elements = 0;
  for (const Step& step : steps) {
    if (is_view(step.record.op())) continue;
    for (const Input& input : plan.inputs_of(step)) elements += plan.fates[input.id].shape.size();
    if (elements >= kFewestElements) return true;
  }
  return false;
}

}  // namespace

bool needs_library_threads(const Processor& processor, const graph::Record& record) {
  switch (record.op()) {
    case graph::Op::kCustomCall:
      return processor.library_kernels.contains(record.as<graph::op::CustomCall>().target);
    case graph::Op::kDot: return record.shape().dtype() != DType::kF32;
    case graph::Op::kSort: return is_float(record.shape().dtype());
    case graph::Op::kFft: return true;
    default: return false;
  }
}

std::vector<Stretch> stretches_of(const Plan& plan, const Processor& processor) {
  const auto is_for_library = [&](const Step& step) {
    return needs_library_threads(processor, step.record);
  };
  std::vector<Stretch> stretches;
  const auto end = plan.steps.end();
  for (auto first = plan.steps.begin(); first != end;) {
    const auto middle = std::find_if(first, end, is_for_library);
    const auto last = std::find_if_not(middle, end, is_for_library);
    stretches.push_back({{first, middle}, has_much_work(plan, {first, middle})});
    if (middle != last) stretches.push_back({{middle, last}, false});
    first = last;
  }
  return stretches;
}

}  // namespace lockstep::cpu::evaluator
