#include "cpu/evaluator/evaluator.h"

#include <algorithm>

#include "cpu/evaluator/costs.h"
#include "cpu/evaluator/early_evaluation.h"
#include "runtime/target.h"

namespace lockstep::cpu::evaluator {
namespace {

using graph::Op;
namespace op = graph::op;

class PlannedEvaluator final : public runtime::Evaluator {
 public:
  PlannedEvaluator(const Processor& processor, const graph::Key& key, Plan plan)
      : processor_(processor),
        plan_(std::move(plan)),
        stretches_(stretches_of(plan_, processor)),
        estimate_(evaluator::estimate(key, plan_, processor)) {}

  Results start(const runtime::Target& target, std::span<runtime::Memory* const> arguments,
                std::span<const uint64_t> scalars, int /*launch_id*/) const override {
    Evaluation evaluation(processor_, plan_, stretches_, target.platform);
    auto argument = arguments.begin();
    const uint64_t* scalar = scalars.data();
    for (const Step& leaf : plan_.leaves()) {
      leaf.record.op() == Op::kData
          ? evaluation.bind(leaf.record, **argument++)
          : evaluation.bind(leaf.record, Strided::borrow(leaf.record.shape(), scalar++));
    }
    std::optional<Processor::Alone> alone;
    if (estimate_.is_brief) alone.emplace();
    return evaluation.finish();
  }

  std::unique_ptr<runtime::EarlyRun> start_early(const runtime::Target& target) const override {
    return std::make_unique<EarlyEvaluation>(processor_, plan_, stretches_, target.platform);
  }

  int64_t needed_bytes() const override { return plan_.peak_bytes; }
  Estimate estimate() const override { return estimate_; }

  bool waits_for_nobody() const noexcept override {
    const auto effect = std::ranges::find_if(plan_.steps, [](const Step& step) {
      return step.record.op() == Op::kCustomCall && step.record.has_effect();
    });
    return effect == plan_.steps.end() ||
           processor_.waits_for_nobody(effect->record.as<op::CustomCall>().parameters);
  }

 private:
  const Processor& processor_;
  Plan plan_;
  std::vector<Stretch> stretches_;
  Estimate estimate_;
};

}  // namespace

std::unique_ptr<runtime::Evaluator> make_evaluator(const Processor& processor,
                                                   const graph::Key& key,
                                                   std::span<const uint64_t> births) {
  std::optional<Plan> plan = Plan::of(key, births, processor.loops);
  if (!plan) return nullptr;
  return std::make_unique<PlannedEvaluator>(processor, key, std::move(*plan));
}

}  // namespace lockstep::cpu::evaluator
