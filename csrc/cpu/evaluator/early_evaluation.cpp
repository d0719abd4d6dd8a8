#include "cpu/evaluator/early_evaluation.h"

#include <algorithm>

namespace lockstep::cpu::evaluator {
namespace {

bool is_argument(const graph::Record& leaf) { return leaf.op() == graph::Op::kData; }

}  // namespace

EarlyEvaluation::EarlyEvaluation(const Processor& processor, const Plan& plan,
                                 std::span<const Stretch> stretches,
                                 const runtime::Platform& platform)
    : plan_(plan),
      evaluation_(processor, plan, stretches, platform),
      leaf_of_(plan.fates.size()),
      affordable_bytes_(std::max(plan.peak_bytes / 16, int64_t{16} << 20)) {
  processor.library->stop_spinning();
  size_t arguments = 0;
  size_t scalars = 0;
  for (const Step& step : plan.leaves())
    leaves_.push_back({step.record, is_argument(step.record) ? arguments++ : scalars++});
  for (Leaf& leaf : leaves_) leaf_of_[leaf.record.first_result()] = &leaf;
}

void EarlyEvaluation::advance(Inputs& inputs, const std::stop_token& halt) {
  const auto may_take = [&](const Step& step) {
    if (halt.stop_requested() || step.record.has_effect() || !find_leaves(step, inputs))
      return false;
    bind_leaves(step);
    return can_afford(step);
  };
  evaluation_.advance(may_take, halt);
}

bool EarlyEvaluation::find_leaves(const Step& step, Inputs& inputs) {
  return std::ranges::all_of(plan_.inputs_of(step), [&](const Input& input) {
    Leaf* const leaf = leaf_of_[input.id];
    if (leaf == nullptr || leaf->data != nullptr) return true;
    leaf->data =
        is_argument(leaf->record) ? inputs.argument(leaf->index) : inputs.scalar(leaf->index);
    return leaf->data != nullptr;
  });
}

void EarlyEvaluation::bind_leaves(const Step& step) {
  for (const Input& input : plan_.inputs_of(step)) {
    Leaf* const leaf = leaf_of_[input.id];
    if (leaf == nullptr || std::exchange(leaf->is_bound, true)) continue;
    const graph::Shape shape = leaf->record.shape();
    Strided value = Strided::borrow(shape, leaf->data);
    if (is_argument(leaf->record) && leaf->record.is_flagged())
      value.block = leaf->block = std::make_shared<Block>(Block{{}, shape.bytes(), shape});
    evaluation_.bind(leaf->record, std::move(value));
  }
}

bool EarlyEvaluation::can_afford(const Step& step) {
  if (is_view(step.record.op())) return true;
  for (const auto [id, is_last_use] : plan_.inputs_of(step)) {
    const std::shared_ptr<Block>& block = evaluation_.value(id).block;
    const bool is_donated = block && block->shape;
    const bool would_be_spare = block.use_count() == 2 || is_update(step.record.op());
    if (is_last_use && is_donated && would_be_spare) affordable_bytes_ -= block->bytes;
  }
  return affordable_bytes_ >= 0;
}

bool EarlyEvaluation::fits(std::span<runtime::Memory* const> arguments,
                           std::span<const uint64_t> scalars) const {
  return std::ranges::all_of(leaves_, [&](const Leaf& leaf) {
    if (!leaf.is_bound) return true;
    return is_argument(leaf.record)
               ? leaf.data == arguments[leaf.index]->host_data()
               : *static_cast<const uint64_t*>(leaf.data) == scalars[leaf.index];
  });
}

runtime::Executable::Results EarlyEvaluation::finish(std::span<runtime::Memory* const> arguments,
                                                     std::span<const uint64_t> scalars) {
  for (auto& [record, index, data, is_bound, block] : leaves_) {
    if (block) std::exchange(block, nullptr)->memory = std::move(*arguments[index]);
    if (is_bound) continue;
    is_argument(record)
        ? evaluation_.bind(record, *arguments[index])
        : evaluation_.bind(record, Strided::borrow(record.shape(), &scalars[index]));
  }
  return evaluation_.finish();
}

}  // namespace lockstep::cpu::evaluator
