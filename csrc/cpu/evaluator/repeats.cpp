#include "cpu/evaluator/repeats.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>

namespace lockstep::cpu::evaluator {
namespace {

using graph::Op;
using graph::Record;

bool narrows(const Record& record, const Plan& plan) {
  return record.applies(graph::Primitive::kConvert) && record.operands().size() == 1 &&
         record.shape().bytes() < plan.fates[record.operands().front()].shape.bytes();
}

bool rearranges(const Record& record) {
  return record.op() == Op::kTranspose || record.op() == Op::kReshape;
}

bool undoes(const Record& second, const Record& first, const Plan& plan) {
  if (second.op() != first.op()) return false;
  if (second.op() == Op::kReshape)
    return second.shape() == plan.fates[first.operands().front()].shape;
  return std::ranges::equal(
      second.as<graph::op::Transpose>().permutation,
      graph::inverse_permutation(first.as<graph::op::Transpose>().permutation));
}

// It knows the records that it has been asked about.
class Originals {
 public:
  explicit Originals(const Plan& plan) : plan_(plan) {}

  // The earlier value that has the record's elements, if any.
  std::optional<int64_t> find(const Record& record) {
    if (record.shape().bytes() < kLargeBytes / 2 || record.is_flagged()) return std::nullopt;
    if (rearranges(record)) {
      const auto first = views_.find(record.operands().front());
      if (first != views_.end() && undoes(record, first->second, plan_))
        return first->second.operands().front();
      views_.emplace(record.first_result(), record);
    } else if (narrows(record, plan_)) {
      const auto [first, is_new] =
          casts_.try_emplace(record.operands().front(), record.first_result());
      if (!is_new && plan_.fates[first->second].shape == record.shape()) return first->second;
    }
    return std::nullopt;
  }

 private:
  const Plan& plan_;
  // By their results, and by their operands.
  std::unordered_map<int64_t, Record> views_;
  std::unordered_map<int64_t, int64_t> casts_;
};

void drop_unread_views(std::vector<Record>& records, const Plan& plan) {
  std::vector<bool> is_read(plan.fates.size());
  const auto is_unread = [&](const Record& record) {
    return rearranges(record) && !record.is_flagged() && !is_read[record.first_result()];
  };
  for (const Record& record : std::views::reverse(records)) {
    if (is_unread(record)) continue;
    for (const int64_t operand : record.operands()) is_read[operand] = true;
  }
  std::erase_if(records, is_unread);
}

}  // namespace

std::vector<Record> without_repeats(std::vector<Record> records, Plan& plan) {
  Originals originals(plan);
  std::unordered_map<int64_t, int64_t> replacements;
  const auto replaced = [&](int64_t id) {
    const auto found = replacements.find(id);
    return found != replacements.end() ? found->second : id;
  };
  auto kept = records.begin();
  for (Record record : records) {
    if (!replacements.empty()) record = plan.with_operands(record, replaced);
    if (const std::optional<int64_t> original = originals.find(record)) {
      replacements.emplace(record.first_result(), *original);
    } else {
      *kept++ = record;
    }
  }
  records.erase(kept, records.end());
  if (!replacements.empty()) drop_unread_views(records, plan);
  return records;
}

}  // namespace lockstep::cpu::evaluator
