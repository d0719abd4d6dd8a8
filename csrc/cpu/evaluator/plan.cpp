#include "cpu/evaluator/plan.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <unordered_map>

#include "cpu/evaluator/assembler.h"
#include "cpu/evaluator/costs.h"
#include "cpu/evaluator/inlining.h"
#include "cpu/evaluator/joins.h"
#include "cpu/evaluator/recomputation.h"
#include "cpu/evaluator/repeats.h"
#include "cpu/evaluator/row_blocks.h"
#include "cpu/evaluator/row_sums.h"
#include "cpu/evaluator/window_sums.h"

namespace lockstep::cpu::evaluator {
namespace {

using graph::Op;
using graph::Record;

constexpr int32_t kNone = -1;
constexpr int32_t kSeveral = -2;

// Its second operand is then a join that is made for it alone, if it indexes several dims.
bool takes_indices(const Record& record) {
  return record.op() == Op::kGather || record.op() == Op::kScatter;
}

// Records are named by their place in the order of births.
class Planner {
 public:
  Planner(std::span<const Record> records, const kernels::Loops& loops, Plan& plan)
      : records_(records),
        loops_(loops),
        plan_(plan),
        nodes_(records_.size()),
        users_(plan.fates.size(), kNone),
        assembler_(loops, plan) {}

  void run() {
    find_loops();
    for (auto place = static_cast<int32_t>(records_.size()); place-- > 0;) fuse(place);
    for (int32_t place = 0; place < std::ssize(records_); ++place) {
      if (nodes_[place].root == place && !parts_.contains(records_[place].first_result()))
        plan_.steps.push_back(step_of(place));
    }
    hasten_reductions();
    for (const Step& step : std::views::reverse(plan_.steps)) {
      const auto inputs = std::span(plan_.inputs).subspan(step.first_input, step.input_count);
      for (Input& input : std::views::reverse(inputs))
        input.is_last_use = !std::exchange(plan_.fates[input.id].is_needed, true);
    }
  }

 private:
  struct Node {
    kernels::Loop loop = nullptr;
    // What the earlier records that cannot be fused allocate.
    int64_t earlier_bytes = 0;
    // The record whose step computes this one.
    int32_t root = kNone;
    // Those of one step form a list. It starts at the root, and goes on from first to last.
    int32_t next = kNone;
    int32_t member_count = 1;
  };

  graph::Shape shape_of(int64_t id) const { return plan_.fates[id].shape; }

  void find_loops() {
    int64_t bytes = 0;
    for (size_t place = 0; place < records_.size(); ++place) {
      const Record& record = records_[place];
      Node& node = nodes_[place];
      node.earlier_bytes = bytes;
      node.loop = loop_of(record, plan_, loops_);
      if (node.loop == nullptr && !is_view(record.op())) bytes += record.shape().bytes();
    }
  }

  // Fusing puts a node off until its root, and keeps its operands that long. So a running total of
  // many large values is not fused, and a widening always is.
  bool may_join(int32_t place, int32_t root) const {
    const Record& record = records_[place];
    const Record& last = records_[root];
    if (takes_indices(last)) return record.op() == Op::kConcatenate && !record.is_flagged();
    // A part is written to one window, which has elements.
    if (last.op() == Op::kConcatenate &&
        (record.shape().size() == 0 ||
         std::ranges::count(last.operands(), record.first_result()) != 1))
      return false;
    const graph::Shape terms =
        last.op() == Op::kReduce ? shape_of(last.operands().front()) : last.shape();
    if (nodes_[place].loop == nullptr || record.is_flagged() ||
        record.shape().rank() != terms.rank() || nodes_[root].member_count >= kMostFused)
      return false;
    const int64_t bytes = record.shape().bytes();
    return nodes_[root].earlier_bytes - nodes_[place].earlier_bytes <= kLargeBytes + (2 * bytes) ||
           (record.operands().size() == 1 && shape_of(record.operands().front()).bytes() < bytes);
  }

  // All that use the record's results have been seen.
  void fuse(int32_t place) {
    const Record& record = records_[place];
    Node& node = nodes_[place];
    const int32_t user = users_[record.first_result()];
    const bool joins = user >= 0 && may_join(place, user);
    const bool is_part = joins && records_[user].op() == Op::kConcatenate;
    node.root = joins && !is_part ? user : place;
    if (is_part) {
      parts_.emplace(record.first_result(), place);
    } else if (joins) {
      node.next = std::exchange(nodes_[user].next, place);
      ++nodes_[user].member_count;
    }
    const bool fuses =
        node.loop != nullptr || record.op() == Op::kReduce || (!joins && is_large_join(record));
    const bool wants_row_major =
        record.op() == Op::kCustomCall || record.op() == Op::kStrided ||
        (record.op() == Op::kReshape && plan_.fates[record.first_result()].is_wanted_row_major);
    for (const int64_t operand : record.operands()) {
      int32_t& users = users_[operand];
      const bool is_indices = takes_indices(record) && operand == record.operands()[1];
      users =
          (fuses || is_indices) && (users == kNone || users == node.root) ? node.root : kSeveral;
      plan_.fates[operand].is_wanted_row_major |= wants_row_major;
    }
  }

  Step step_of(int32_t root) {
    const Record& record = records_[root];
    Step step{record, static_cast<int32_t>(plan_.inputs.size()),
              static_cast<int32_t>(plan_.instructions.size())};
    const bool is_reduction =
        record.op() == Op::kReduce && shape_of(record.operands().front()).size() > 0;
    const int32_t first_member = nodes_[root].next;
    if (record.op() == Op::kReduce && !is_reduction) {
      plan_.inputs.push_back({static_cast<int32_t>(record.operands().back())});
    } else if (takes_indices(record) && first_member != kNone) {
      const IntSpan operands = record.operands();
      for (const IntSpan some :
           {operands.first(1), records_[first_member].operands(), operands.subspan(2)}) {
        for (const int64_t operand : some) plan_.inputs.push_back({static_cast<int32_t>(operand)});
      }
    } else if (record.op() == Op::kConcatenate) {
      add_parts(step);
    } else if (first_member != kNone || nodes_[root].loop != nullptr) {
      for (int32_t place = first_member; place != kNone; place = nodes_[place].next)
        assembler_.add(records_[place], nodes_[place].loop);
      if (nodes_[root].loop != nullptr) assembler_.add(record, nodes_[root].loop);
      assembler_.finish(step);
    } else {
      for (const int64_t operand : is_reduction ? record.operands().first(1) : record.operands())
        plan_.inputs.push_back({static_cast<int32_t>(operand)});
      step.register_count = is_reduction ? 1 : 0;
      step.widest_bytes = byte_size(record.shape().dtype());
    }
    step.input_count = static_cast<int32_t>(plan_.inputs.size()) - step.first_input;
    return step;
  }

  void add_parts(Step& join) {
    join.first_part = static_cast<int32_t>(plan_.parts.size());
    for (const int64_t id : join.record.operands()) {
      if (const auto computed = parts_.find(id); computed != parts_.end()) {
        plan_.parts.push_back(step_of(computed->second));
        ++join.part_count;
      } else {
        plan_.inputs.push_back({static_cast<int32_t>(id)});
      }
    }
  }

  // One that reads a single large value, as a gradient's norm does, runs while that is still in the
  // cache. It must not make the program wait sooner for a kernel that works in the background.
  void hasten_reductions() {
    std::vector<Step>& steps = plan_.steps;
    std::vector<int32_t> makers(plan_.fates.size());
    std::vector<std::pair<int32_t, int32_t>> order(steps.size());
    for (int32_t place = 0; place < std::ssize(steps); ++place) {
      const Record& record = steps[place].record;
      std::fill_n(&makers[record.first_result()], record.result_count(), place);
      order[place] = {place, place};
      if (record.op() != Op::kReduce || steps[place].input_count != 1) continue;
      const int32_t input = plan_.inputs_of(steps[place]).front().id;
      const Record& maker = steps[makers[input]].record;
      if (shape_of(input).bytes() >= kLargeBytes && !maker.has_effect() &&
          !maker.operands().empty())
        order[place].first = order[makers[input]].first;
    }
    if (std::ranges::is_sorted(order)) return;
    std::ranges::sort(order);
    std::vector<Step> sorted;
    sorted.reserve(steps.size());
    for (const auto& [after, place] : order) sorted.push_back(steps[place]);
    steps = std::move(sorted);
  }

  std::span<const Record> records_;
  const kernels::Loops& loops_;
  Plan& plan_;
  std::vector<Node> nodes_;
  // For each result, the one step that could take it in.
  std::vector<int32_t> users_;
  // The places of the formulas' roots that a join computes as its parts, by their results.
  std::unordered_map<int64_t, int32_t> parts_;
  Assembler assembler_;
};

// Returns the place of the record at which most memory is held.
size_t add_steps(const std::vector<Record>& records, const kernels::Loops& loops, Plan& plan) {
  Planner(records, loops, plan).run();
  const Peak peak = find_peak(plan);
  plan.peak_bytes = peak.bytes;
  return std::ranges::find(records, peak.result, &Record::first_result) - records.begin();
}

}  // namespace

kernels::Loop loop_of(const Record& record, const Plan& plan, const kernels::Loops& loops) {
  if (record.op() != Op::kCompare && record.op() != Op::kElementwise) return nullptr;
  const DType operand = plan.fates[record.operands().back()].shape.dtype();
  if (record.op() == Op::kElementwise) {
    return loops.elementwise(record.as<graph::op::Elementwise>().primitive, operand,
                             record.shape().dtype());
  }
  const kernels::Loop loop = loops.compare(record.as<graph::op::Compare>().direction, operand);
  graph::expect(loop != nullptr, "complex numbers have no order");
  return loop;
}

bool is_view(Op op) {
  switch (op) {
    case Op::kData:
    case Op::kScalar:
    case Op::kConstant:
    case Op::kIota:
    case Op::kToken:
    case Op::kBitcast:
    case Op::kBroadcast:
    case Op::kReshape:
    case Op::kTranspose:
    case Op::kReverse:
    case Op::kSlice:
    case Op::kDynamicSlice:
    case Op::kStrided:
    case Op::kBarrier:
    case Op::kCheck: return true;
    default: return false;
  }
}

std::span<const Step> Plan::leaves() const {
  return {steps.begin(), std::ranges::find_if(steps, [](const Step& step) {
            return step.record.op() != Op::kData && step.record.op() != Op::kScalar;
          })};
}

int32_t Plan::add_record(std::vector<Record>& records, Op op, IntSpan words, graph::Shape shape,
                         IntSpan operands, const Record* replaced) {
  encoding::Writer writer;
  writer.put(op, operands, words, 1, std::bit_cast<int64_t>(shape),
             replaced != nullptr && replaced->is_flagged());
  if (replaced == nullptr) fates.push_back({shape});
  const int32_t result =
      replaced != nullptr ? replaced->first_result() : static_cast<int32_t>(fates.size()) - 1;
  records.emplace_back(added_words.emplace_back(std::move(writer.words)).data(), result);
  return result;
}

std::optional<Plan> Plan::of(const graph::Key& key, std::span<const uint64_t> births,
                             const kernels::Loops& loops) {
  const std::vector<Record> records = graph::records_of(key);
  Plan plan;
  std::vector<std::pair<uint64_t, size_t>> order;
  order.reserve(records.size());
  plan.fates.reserve(records.back().first_result() + records.back().result_count());
  for (const Record& record : records) {
    constexpr std::array kForTheCompiler{Op::kConvolution, Op::kCollective, Op::kLoopStart};
    if (std::ranges::count(kForTheCompiler, record.op()) > 0) return std::nullopt;
    order.emplace_back(births[order.size()], order.size());
    for (int32_t i = 0; i < record.result_count(); ++i) {
      const bool is_output = record.op() != Op::kData && record.is_flagged(i) &&
                             record.shape(i).dtype() != DType::kToken;
      plan.fates.push_back(Fate::before_planning(record.shape(i), is_output));
    }
  }
  std::ranges::sort(order);
  std::vector<Record> by_birth;
  by_birth.reserve(records.size());
  for (const auto& [birth, index] : order) by_birth.push_back(records[index]);
  by_birth = with_sums_in_windows(without_repeats(std::move(by_birth), plan), plan);
  by_birth = with_rows_read_in_place(std::move(by_birth), plan);
  by_birth = with_scores_in_blocks(std::move(by_birth), loops, plan);
  by_birth = with_joins_put_off(std::move(by_birth), loops, plan);
  by_birth = with_cheap_values_inlined(std::move(by_birth), loops, plan);
  const size_t fullest = add_steps(by_birth, loops, plan);

  // A few more passes are a fair price only for a good share of much memory.
  constexpr int64_t kMuch = int64_t{256} << 20;
  if (plan.peak_bytes < kMuch) return plan;
  Plan lean;
  for (const Fate& fate : plan.fates)
    lean.fates.push_back(Fate::before_planning(fate.shape, fate.is_output));
  add_steps(with_recomputation(by_birth, fullest, loops, lean), loops, lean);
  if (lean.peak_bytes >= plan.peak_bytes / 5 * 4) return plan;
  std::ranges::move(plan.added_words, std::back_inserter(lean.added_words));
  return lean;
}

}  // namespace lockstep::cpu::evaluator
