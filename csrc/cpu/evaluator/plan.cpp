#include "cpu/evaluator/plan.h"

#include <algorithm>
#include <numeric>
#include <ranges>

namespace lockstep::cpu::evaluator {
namespace {

using graph::Op;
using graph::Record;

// So that a formula's registers can be numbered in a byte, and fit the cache.
constexpr int32_t kMostFused = 48;

constexpr int32_t kNone = -1;
constexpr int32_t kSeveral = -2;

// Records are named by their place in the order of births.
class Planner {
 public:
  Planner(std::vector<Record> records, const kernels::Loops& loops, Plan& plan)
      : records_(std::move(records)),
        loops_(loops),
        plan_(plan),
        nodes_(records_.size()),
        users_(plan.fates.size(), kNone),
        registers_(plan.fates.size(), kNone) {}

  void run() {
    find_loops();
    for (auto place = static_cast<int32_t>(records_.size()); place-- > 0;) fuse(place);
    for (int32_t place = 0; place < std::ssize(records_); ++place) {
      if (nodes_[place].root == place) add_step(place);
    }
    for (Input& input : std::views::reverse(plan_.inputs))
      input.is_last_use = !std::exchange(plan_.fates[input.id].is_needed, true);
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
      if (record.op() == Op::kCompare) {
        node.loop = loops_.compare(record.as<graph::op::Compare>().direction,
                                   shape_of(record.operands().back()).dtype());
        graph::expect(node.loop != nullptr, "complex numbers have no order");
      } else if (record.op() == Op::kElementwise) {
        node.loop =
            loops_.elementwise(record.as<graph::op::Elementwise>().primitive,
                               shape_of(record.operands().back()).dtype(), record.shape().dtype());
      }
      if (node.loop == nullptr && !is_view(record.op())) bytes += record.shape().bytes();
    }
  }

  // Fusing puts a node off until its root, and keeps its operands that long. So a running total of
  // many large values is not fused.
  bool may_join(int32_t place, int32_t root) const {
    constexpr int64_t kLittle = 1 << 18;
    const Record& record = records_[place];
    const Record& last = records_[root];
    const graph::Shape terms =
        last.op() == Op::kReduce ? shape_of(last.operands().front()) : last.shape();
    return nodes_[place].loop != nullptr && !record.is_flagged() &&
           record.shape().rank() == terms.rank() && nodes_[root].member_count < kMostFused &&
           nodes_[root].earlier_bytes - nodes_[place].earlier_bytes <=
               kLittle + (2 * record.shape().bytes());
  }

  // All that use the record's results have been seen.
  void fuse(int32_t place) {
    const Record& record = records_[place];
    Node& node = nodes_[place];
    const int32_t user = users_[record.first_result()];
    node.root = user >= 0 && may_join(place, user) ? user : place;
    if (node.root != place) {
      node.next = std::exchange(nodes_[user].next, place);
      ++nodes_[user].member_count;
    }
    const bool fuses = node.loop != nullptr || record.op() == Op::kReduce;
    const bool wants_row_major =
        record.op() == Op::kCustomCall ||
        (record.op() == Op::kReshape && plan_.fates[record.first_result()].is_wanted_row_major);
    for (const int64_t operand : record.operands()) {
      int32_t& users = users_[operand];
      users = fuses && (users == kNone || users == node.root) ? node.root : kSeveral;
      plan_.fates[operand].is_wanted_row_major |= wants_row_major;
    }
  }

  void add_step(int32_t root) {
    const Record& record = records_[root];
    Step step{record, static_cast<int32_t>(plan_.inputs.size()),
              static_cast<int32_t>(plan_.instructions.size())};
    const bool is_reduction =
        record.op() == Op::kReduce && shape_of(record.operands().front()).size() > 0;
    members_.clear();
    for (int32_t place = nodes_[root].next; place != kNone; place = nodes_[place].next)
      members_.push_back(place);
    if (nodes_[root].loop != nullptr) members_.push_back(root);
    if (record.op() == Op::kReduce && !is_reduction) {
      plan_.inputs.push_back({static_cast<int32_t>(record.operands().back())});
    } else if (!members_.empty()) {
      add_formula(step);
    } else {
      for (const int64_t operand : is_reduction ? record.operands().first(1) : record.operands())
        plan_.inputs.push_back({static_cast<int32_t>(operand)});
      step.register_count = is_reduction ? 1 : 0;
      step.widest_bytes = byte_size(record.shape().dtype());
    }
    step.input_count = static_cast<int32_t>(plan_.inputs.size()) - step.first_input;
    plan_.steps.push_back(step);
  }

  void add_formula(Step& step) {
    constexpr int32_t kInner = -3;
    int32_t count = 0;
    int64_t widest = 0;
    std::array<uint8_t, kMostFused> free{};
    for (const int32_t place : members_) registers_[records_[place].first_result()] = kInner;
    for (const int32_t place : members_) {
      widest = std::max(widest, byte_size(records_[place].shape().dtype()));
      for (const int64_t operand : records_[place].operands()) {
        if (registers_[operand] != kNone) continue;
        registers_[operand] = count++;
        plan_.inputs.push_back({static_cast<int32_t>(operand)});
        widest = std::max(widest, byte_size(shape_of(operand).dtype()));
      }
    }
    // From here `users_` has the last member that uses an inner result.
    for (const int32_t place : members_) {
      for (const int64_t operand : records_[place].operands()) users_[operand] = place;
    }
    const int32_t leaf_count = count;
    auto free_end = free.begin();
    for (const int32_t place : members_) {
      const Record& record = records_[place];
      // Never an operand's, whose elements may have another size.
      const int32_t result = free_end == free.begin() ? count++ : *--free_end;
      Instruction instruction{nodes_[place].loop, {}, static_cast<uint8_t>(result)};
      std::ranges::transform(record.operands(), instruction.operands.begin(),
                             [&](int64_t operand) { return registers_[operand]; });
      plan_.instructions.push_back(instruction);
      for (const int64_t operand : record.operands()) {
        if (registers_[operand] >= leaf_count && users_[operand] == place)
          *free_end++ = std::exchange(registers_[operand], kNone);
      }
      registers_[record.first_result()] = result;
    }
    registers_[records_[members_.back()].first_result()] = kNone;
    for (const Input& leaf : std::span(plan_.inputs).subspan(step.first_input))
      registers_[leaf.id] = kNone;
    step.instruction_count = members_.size();
    step.register_count = count;
    step.widest_bytes = widest;
  }

  std::vector<Record> records_;
  const kernels::Loops& loops_;
  Plan& plan_;
  std::vector<Node> nodes_;
  // For each result, the one step whose formula could take it in.
  std::vector<int32_t> users_;
  // For each result, its register in the formula at hand.
  std::vector<int32_t> registers_;
  std::vector<int32_t> members_;
};

}  // namespace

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
    case Op::kBarrier:
    case Op::kCheck: return true;
    default: return false;
  }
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
      plan.fates.push_back({record.shape(i), is_output, is_output, is_output});
    }
  }
  std::ranges::sort(order);
  std::vector<Record> by_birth;
  by_birth.reserve(records.size());
  for (const auto& [birth, index] : order) by_birth.push_back(records[index]);
  Planner(std::move(by_birth), loops, plan).run();
  return plan;
}

}  // namespace lockstep::cpu::evaluator
