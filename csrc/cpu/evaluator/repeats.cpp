#include "cpu/evaluator/repeats.h"

#include <algorithm>
#include <unordered_map>

namespace lockstep::cpu::evaluator {
namespace {

using graph::Record;

bool narrows_a_large_value(const Record& record, const Plan& plan) {
  return record.op() == graph::Op::kElementwise && record.operands().size() == 1 &&
         record.shape().bytes() >= kLargeBytes / 2 && !record.is_flagged() &&
         record.as<graph::op::Elementwise>().primitive == graph::Primitive::kConvert &&
         record.shape().bytes() < plan.fates[record.operands().front()].shape.bytes();
}

}  // namespace

std::vector<Record> without_repeated_casts(std::vector<Record> records, Plan& plan) {
  std::unordered_map<int64_t, int64_t> first_casts;
  std::unordered_map<int64_t, int64_t> replacements;
  const auto replaced = [&](int64_t id) {
    const auto found = replacements.find(id);
    return found != replacements.end() ? found->second : id;
  };
  auto kept = records.begin();
  for (Record record : records) {
    if (!replacements.empty() &&
        !std::ranges::equal(record.operands(), record.operands(), {}, replaced))
      record = plan.with_operands(record, replaced, record.first_result());
    if (narrows_a_large_value(record, plan)) {
      const auto [first, is_new] =
          first_casts.try_emplace(record.operands().front(), record.first_result());
      if (!is_new && plan.fates[first->second].shape == record.shape()) {
        replacements.emplace(record.first_result(), first->second);
        continue;
      }
    }
    *kept++ = record;
  }
  records.erase(kept, records.end());
  return records;
}

}  // namespace lockstep::cpu::evaluator
