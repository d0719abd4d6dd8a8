#include "cpu/evaluator/recomputation.h"

#include <algorithm>

namespace lockstep::cpu::evaluator {
namespace {

using graph::Op;
using graph::Record;

// How many nodes may be computed again for one value.
constexpr int32_t kMostRedone = 16;
constexpr int32_t kLost = kMostRedone + 1;

class Recomputer {
 public:
  Recomputer(std::span<const Record> records, size_t fullest, Plan& plan)
      : early_(records.first(fullest + 1)),
        late_(records.subspan(fullest + 1)),
        plan_(plan),
        values_(plan.fates.size()) {}

  std::vector<Record> run(const kernels::Loops& loops) && {
    for (const Record& record : late_) {
      for (const int64_t operand : record.operands()) values_[operand].is_used_late = true;
    }
    for (const Record& record : early_) appraise(record, loops);
    records_.assign(early_.begin(), early_.end());
    for (const Record& record : late_) records_.push_back(with_copies(record));
    return std::move(records_);
  }

 private:
  struct Value {
    const Record* record = nullptr;
    // The nodes that it takes to have it late, which are none if it is held.
    int32_t cost = 0;
    int32_t copy = -1;
    bool is_used_late = false;
  };

  void appraise(const Record& record, const kernels::Loops& loops) {
    constexpr std::array kPlainViews{Op::kBroadcast, Op::kReshape, Op::kTranspose, Op::kSlice};
    int32_t cost = kLost;
    if (const bool views = std::ranges::count(kPlainViews, record.op()) > 0;
        views || loop_of(record, plan_, loops) != nullptr) {
      cost = views ? 0 : 1;
      for (const int64_t operand : record.operands()) cost += values_[operand].cost;
    }
    for (int32_t i = 0; i < record.result_count(); ++i) {
      const Fate& fate = plan_.fates[record.first_result() + i];
      Value& value = values_[record.first_result() + i];
      const bool is_held = fate.is_output || fate.shape.bytes() < kLargeBytes ||
                           record.operands().empty() || (cost > kMostRedone && value.is_used_late);
      value.record = &record;
      value.cost = is_held ? 0 : std::min(cost, kLost);
    }
  }

  int64_t late_id(int64_t id) {
    Value& value = values_[id];
    if (value.cost == 0) return id;
    if (value.copy < 0) {
      const Record late = with_copies(*value.record);
      value.copy =
          plan_.add_record(records_, late.op(), late.words(), late.shape(), late.operands());
    }
    return value.copy;
  }

  Record with_copies(const Record& record) {
    return plan_.with_operands(record, [&](int64_t id) { return late_id(id); });
  }

  std::span<const Record> early_;
  std::span<const Record> late_;
  Plan& plan_;
  std::vector<Value> values_;
  std::vector<Record> records_;
};

}  // namespace

std::vector<Record> with_recomputation(std::span<const Record> records, size_t fullest,
                                       const kernels::Loops& loops, Plan& plan) {
  return Recomputer(records, fullest, plan).run(loops);
}

}  // namespace lockstep::cpu::evaluator
