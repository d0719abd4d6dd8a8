#include "cpu/evaluator/inlining.h"

#include <algorithm>
#include <map>
#include <ranges>

namespace lockstep::cpu::evaluator {
namespace {

using graph::Op;
using graph::Record;
using graph::Shape;

// In nodes: for one copy of a value, and for all of them.
constexpr int32_t kMostInOne = 6;
constexpr int32_t kMostInAll = 24;
// An operand costs nothing to read if its memory is at most this share of the result's. If no
// element is computed twice, it need only be a broadcast.
constexpr int64_t kSmallShare = 16;
constexpr int64_t kNone = -1;

// Whether each of `from`'s dims is a run of `to`'s. Any strides can then be reshaped with no copy.
bool only_splits(IntSpan from, IntSpan to) {
  auto next = to.begin();
  return std::ranges::all_of(from, [&](int64_t size) {
    int64_t run = 1;
    while (run < size) run *= *next++;
    return run == size;
  });
}

class Inliner {
 public:
  Inliner(std::span<const Record> records, const kernels::Loops& loops, Plan& plan)
      : given_(records), loops_(loops), plan_(plan), values_(plan.fates.size()) {}

  std::vector<Record> run() && {
    for (const Record& record : std::views::reverse(given_)) count_as_reader(record);
    for (const Record& record : given_) {
      appraise(record);
      if (values_[record.first_result()].is_inlined()) continue;
      const auto own = [&](int64_t id) { return values_[id].is_inlined() ? copy(id, {}) : id; };
      records_.push_back(plan_.with_operands(record, own));
    }
    return std::move(records_);
  }

 private:
  struct Value {
    bool is_inlined() const { return nodes > 0; }

    const Record* record = nullptr;
    int32_t readers = 0;
    // By all of those together.
    int64_t elements_read = 0;
    // It is a result, or something other than a formula reads it.
    bool needs_memory = false;
    // The memory that it keeps alive, which for a view is its operand's.
    int64_t held_bytes = 0;
    // Those of a copy, and the one large value that they read.
    int32_t nodes = 0;
    int64_t source = kNone;
  };

  // The first is taken last.
  using Views = std::vector<const Record*>;

  Shape shape_of(int64_t id) const { return plan_.fates[id].shape; }

  // Whether it is a view that could be taken of a formula's operands instead, at no cost.
  bool commutes(const Record& record) const {
    switch (record.op()) {
      case Op::kSlice:
      case Op::kDynamicSlice:
      case Op::kTranspose: return true;
      case Op::kReshape:
        return only_splits(shape_of(record.operands().front()).dims(), record.shape().dims());
      default: return false;
    }
  }

  // All that read the record's results have been counted.
  void count_as_reader(const Record& record) {
    Value& own = values_[record.first_result()];
    own.needs_memory |= record.is_flagged();
    const bool passes_on = record.shape().size() > 0 && commutes(record);
    const bool is_formula = record.op() == Op::kReduce || loop_of(record, plan_, loops_) != nullptr;
    for (const int64_t id : record.operands()) {
      values_[id].readers += passes_on ? own.readers : 1;
      values_[id].elements_read += passes_on ? own.elements_read : shape_of(id).size();
      values_[id].needs_memory |= passes_on ? own.needs_memory : !is_formula;
    }
  }

  bool is_cheap(const Record& record) const {
    const kernels::Loop loop = loop_of(record, plan_, loops_);
    return loop != nullptr && loops_.links_of(loop) != nullptr &&
           loop != loops_.elementwise(graph::Primitive::kDivide, DType::kF32, DType::kF32);
  }

  void appraise(const Record& record) {
    for (int32_t i = 0; i < record.result_count(); ++i)
      values_[record.first_result() + i].held_bytes = record.shape(i).bytes();
    Value& own = values_[record.first_result()];
    own.record = &record;
    if (is_view(record.op()) && !record.operands().empty()) {
      const Value& viewed = values_[record.operands().front()];
      std::tie(own.held_bytes, own.nodes, own.source) =
          std::tie(viewed.held_bytes, viewed.nodes, viewed.source);
      return;
    }
    if (own.needs_memory || own.readers == 0 || own.held_bytes < kLargeBytes || !is_cheap(record))
      return;
    const int64_t small_share = own.elements_read <= record.shape().size() ? 2 : kSmallShare;
    int32_t nodes = 1;
    for (const int64_t id : record.operands()) {
      const Value& operand = values_[id];
      nodes += operand.nodes;
      const int64_t source = operand.is_inlined() ? operand.source : id;
      if (source == kNone || small_share * values_[source].held_bytes <= own.held_bytes) continue;
      // Readers must not read more than before, nor keep more alive.
      if (values_[source].held_bytes > own.held_bytes) return;
      if (own.source != kNone && own.source != source) return;
      own.source = source;
    }
    if (nodes <= kMostInOne && nodes * own.readers <= kMostInAll) own.nodes = nodes;
  }

  int64_t copy(int64_t id, Views views) {
    if (!values_[id].is_inlined()) {
      for (const Record* view : std::views::reverse(views)) id = seen_by(*view, id);
      return id;
    }
    const Record& record = *values_[id].record;
    if (is_view(record.op())) {
      views.push_back(&record);
      return copy(record.operands().front(), std::move(views));
    }
    graph::Ints operands;
    for (const int64_t operand : record.operands()) operands.push_back(copy(operand, views));
    const Shape seen = (views.empty() ? record : *views.front()).shape();
    return plan_.add_record(records_, record.op(), record.words(),
                            seen.with(record.shape().dtype()), operands);
  }

  // Equal views are one, so that a formula computes equal copies once.
  int64_t seen_by(const Record& view, int64_t id) {
    if (shape_of(id).rank() == 0) return id;
    const Shape shape = view.shape().with(shape_of(id).dtype());
    const graph::Ints operands = graph::joined({&id, 1}, view.operands().subspan(1));
    const auto [place, is_new] =
        views_.try_emplace({view.op(), graph::joined(operands, view.words()), shape.dims()});
    if (is_new)
      place->second = plan_.add_record(records_, view.op(), view.words(), shape, operands);
    return place->second;
  }

  std::span<const Record> given_;
  const kernels::Loops& loops_;
  Plan& plan_;
  std::vector<Value> values_;
  std::map<std::tuple<Op, graph::Ints, graph::Ints>, int64_t> views_;
  std::vector<Record> records_;
};

}  // namespace

std::vector<Record> with_cheap_values_inlined(std::vector<Record> records,
                                              const kernels::Loops& loops, Plan& plan) {
  const auto is_large_pass = [](const Record& record) {
    return record.op() == Op::kElementwise && record.shape().bytes() >= kLargeBytes;
  };
  if (std::ranges::none_of(records, is_large_pass)) return records;
  return Inliner(records, loops, plan).run();
}

}  // namespace lockstep::cpu::evaluator
