// For a pass that puts one record in the place of several: which record makes each value.
#pragma once

#include "cpu/evaluator/plan.h"

namespace lockstep::cpu::evaluator {

class Makers {
 public:
  // The records must outlive it.
  Makers(std::span<const graph::Record> records, const Plan& plan) : values_(plan.fates.size()) {
    for (const graph::Record& record : records) {
      for (const int64_t operand : record.operands()) ++values_[operand].uses;
      for (int32_t i = 0; i < record.result_count(); ++i)
        values_[record.first_result() + i] = {&record, record.is_flagged(i) ? 1 : 0};
    }
  }

  const graph::Record& of(int64_t id) const { return *values_[id].record; }
  // Being a result of the program counts as one.
  bool has_one_use(int64_t id) const { return values_[id].uses == 1; }

  void drop(int64_t id) { values_[id].is_dropped = true; }
  std::vector<graph::Record> without_dropped(std::vector<graph::Record> records) const {
    std::erase_if(records, [&](const graph::Record& record) {
      return record.first_result() < std::ssize(values_) &&
             values_[record.first_result()].is_dropped;
    });
    return records;
  }

 private:
  struct Value {
    const graph::Record* record = nullptr;
    int32_t uses = 0;
    bool is_dropped = false;
  };

  std::vector<Value> values_;
};

}  // namespace lockstep::cpu::evaluator
