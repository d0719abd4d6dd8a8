#include "cpu/evaluator/row_blocks.h"

#include <ranges>
#include <unordered_map>

#include "cpu/evaluator/makers.h"
#include "cpu/kernels/vectorised.h"

namespace lockstep::cpu::evaluator {
namespace {

using encoding::encode;
using graph::Ints;
using graph::Op;
using graph::Record;
namespace op = graph::op;

constexpr int64_t kLeastBytes = int64_t{64} << 20;
// The products pack the weight again for each block, which fewer rows would not repay.
constexpr int64_t kSumsInABlock = 2;

bool calls(const Record& record, std::string_view kernel) {
  return record.op() == Op::kCustomCall && record.as<op::CustomCall>().target == kernel;
}

bool is_large_gradient_of_a_loss(const Record& record) {
  return record.shape().bytes() >= kLeastBytes && calls(record, kernels::kSoftmaxBackward) &&
         record.operands().size() == 3;
}

// The gradient of `x @ w` then sums over its operands' rows, as that of a linear layer does.
std::vector<Record> with_transposes_in_products(const std::vector<Record>& records, Plan& plan) {
  Makers makers(records, plan);
  std::vector<Record> result;
  for (const Record& record : records) {
    const bool is_product = record.op() == Op::kDot && record.shape().dtype() == DType::kF32;
    const Record* const left = is_product ? &makers.of(record.operands()[0]) : nullptr;
    if (left == nullptr || left->op() != Op::kTranspose || left->shape().rank() != 2 ||
        record.as<op::Dot>().batch_rank != 0 || !makers.has_one_use(left->first_result())) {
      result.push_back(record);
      continue;
    }
    auto dot = record.as<op::Dot>();
    dot.left_dim = left->as<op::Transpose>().permutation[dot.left_dim];
    makers.drop(left->first_result());
    plan.add_record(result, Op::kDot, encode(dot), record.shape(),
                    Ints{left->operands()[0], record.operands()[1]}, &record);
  }
  return makers.without_dropped(std::move(result));
}

// The values around one such gradient that have a score for each row and class, and that nothing
// needs whole.
class Scores {
 public:
  Scores(std::span<const Record> records, const Record& gradient, const kernels::Loops& loops,
         Plan& plan)
      : records_(records),
        loops_(loops),
        plan_(plan),
        makers_(records, plan),
        rows_(gradient.shape().dims()[0]),
        classes_(gradient.shape().dims()[1]),
        rows_of_a_sum_(kernels::terms_summed_at_once(rows_)),
        roles_(plan.fates.size()) {
    find_roles();
    keep_those_joined_to(gradient);
  }

  // The blocks stand where the last of their records stood, and what needs their results waits for
  // them. Empty if they need that themselves, as when a row's weight depends on its loss.
  std::vector<Record> in_blocks() && {
    const int64_t height = kSumsInABlock * rows_of_a_sum_;
    const int64_t count = (rows_ + rows_of_a_sum_ - 1) / rows_of_a_sum_ / kSumsInABlock;
    if (cut_.empty() || count < 2) return {};
    const Record* const end = cut_.back() + 1;
    std::vector<Record> waiting;
    std::vector<bool> waits(roles_.size());
    for (const Record& record : std::span(records_.data(), end)) {
      const bool must_wait =
          std::ranges::any_of(record.operands(), [&](int64_t id) { return waits[id]; });
      if (role_of(record) != Role::kNone) {
        if (must_wait) return {};
        waits[record.first_result()] = role_of(record) != Role::kScores;
        continue;
      }
      std::fill_n(waits.begin() + record.first_result(), record.result_count(), must_wait);
      (must_wait ? waiting : result_).push_back(record);
    }
    for (int64_t block = 0; block < count; ++block)
      add_block({block * height, block + 1 < count ? height : rows_ - (block * height)});
    result_.insert(result_.end(), waiting.begin(), waiting.end());
    result_.insert(result_.end(), end, std::to_address(records_.end()));
    return std::move(result_);
  }

 private:
  enum class Role : uint8_t {
    kNone,
    kScores,
    // The rest read scores. Of these two, each block gives some rows.
    kProduct,
    kChoice,
    // A product that sums over the rows.
    kTotal,
  };
  struct Rows {
    int64_t first, count;
  };

  graph::Shape shape_of(int64_t id) const { return plan_.fates[id].shape; }
  Role& role_of(const Record& record) { return roles_[record.first_result()]; }

  bool has_scores(graph::Shape shape) const {
    return shape.rank() >= 2 && shape.dims().back() == classes_ && shape.size() == rows_ * classes_;
  }

  // The kernel sums a thin product in another order.
  Role role_of_product(const Record& record) const {
    const auto dot = record.as<op::Dot>();
    const graph::Shape shape = record.shape();
    const graph::Shape left = shape_of(record.operands()[0]);
    if (shape.dtype() != DType::kF32 || dot.batch_rank != 0 || shape.rank() != 2 ||
        left.rank() != 2 || left.dims()[0] != rows_ ||
        std::ranges::min(shape.dims()) <= kernels::kThin)
      return Role::kNone;
    return dot.left_dim == 1 ? Role::kProduct : dot.right_dim == 0 ? Role::kTotal : Role::kNone;
  }

  // As nll_loss takes each row's own class.
  bool chooses_in_each_row(const Record& gather) const {
    const Record& indices = makers_.of(gather.operands()[1]);
    if (gather.shape().dims() != Ints{rows_} || indices.op() != Op::kConcatenate ||
        indices.operands().size() != 2 ||
        !std::ranges::equal(gather.as<op::Gather>().dims, std::array{0, 1}))
      return false;
    const Record* column = &makers_.of(indices.operands()[0]);
    if (column->op() == Op::kReshape) column = &makers_.of(column->operands()[0]);
    return column->op() == Op::kIota &&
           column->shape().dims()[column->as<op::Iota>().dim] == rows_ &&
           shape_of(gather.operands()[0]).rank() == 2;
  }

  Role possible_role(const Record& record, bool is_needed_whole) const {
    const Op kind = record.op();
    const bool is_cut = has_scores(record.shape()) && !is_needed_whole;
    if (kind == Op::kDot) {
      const Role role = role_of_product(record);
      return role == Role::kProduct && is_cut ? Role::kScores : role;
    }
    if (kind == Op::kGather) return chooses_in_each_row(record) ? Role::kChoice : Role::kNone;
    const bool goes_by_rows =
        loop_of(record, plan_, loops_) != nullptr || calls(record, kernels::kSoftmax) ||
        calls(record, kernels::kSoftmaxBackward) ||
        (kind == Op::kReshape && has_scores(shape_of(record.operands().front())));
    return goes_by_rows && is_cut ? Role::kScores : Role::kNone;
  }

  bool takes_rows_of(const Record& record, size_t operand) {
    if (role_of(record) == Role::kNone || shape_of(record.operands()[operand]).rank() == 0)
      return false;
    return operand == 0 || role_of(record) == Role::kTotal ||
           (record.op() != Op::kDot && record.op() != Op::kGather);
  }

  void find_roles() {
    std::vector<bool> is_needed_whole(roles_.size());
    for (const Record& record : std::views::reverse(records_)) {
      role_of(record) =
          possible_role(record, record.is_flagged() || is_needed_whole[record.first_result()]);
      for (size_t i = 0; i < record.operands().size(); ++i) {
        if (!takes_rows_of(record, i)) is_needed_whole[record.operands()[i]] = true;
      }
    }
  }

  void keep_those_joined_to(const Record& gradient) {
    std::vector<bool> is_joined(roles_.size());
    is_joined[gradient.first_result()] = role_of(gradient) == Role::kScores;
    for (bool has_grown = true; std::exchange(has_grown, false);) {
      for (const Record& record : records_) {
        for (const int64_t id : record.operands()) {
          if (roles_[id] != Role::kScores || is_joined[id] == is_joined[record.first_result()])
            continue;
          is_joined[id] = is_joined[record.first_result()] = has_grown = true;
        }
      }
    }
    for (const Record& record : records_) {
      if (is_joined[record.first_result()]) {
        cut_.push_back(&record);
      } else {
        role_of(record) = Role::kNone;
      }
    }
  }

  int64_t add(Op kind, IntSpan words, graph::Shape shape, IntSpan operands,
              const Record* replaced = nullptr) {
    return plan_.add_record(result_, kind, words, shape, operands, replaced);
  }

  static graph::Shape with_rows(graph::Shape shape, int64_t count) {
    return {shape.dtype(), shape.rank() == 1 ? Ints{count} : Ints{count, shape.dims().back()}};
  }

  int64_t slice(int64_t id, Rows rows) {
    const graph::Shape shape = shape_of(id);
    if (shape.rank() > 2) {
      const auto [matrix, is_new] = matrices_.try_emplace(id);
      if (is_new) matrix->second = add(Op::kReshape, {}, with_rows(shape, rows_), {&id, 1});
      id = matrix->second;
    }
    const Ints starts = shape.rank() == 1 ? Ints{rows.first} : Ints{rows.first, 0};
    return add(Op::kSlice, encode(op::Slice{starts}), with_rows(shape, rows.count), {&id, 1});
  }

  void add_block(Rows rows) {
    const bool is_last = rows.first + rows.count == rows_;
    for (const Record* record : cut_) {
      Ints operands(record->operands().begin(), record->operands().end());
      for (size_t i = 0; i < operands.size(); ++i) {
        const int64_t id = operands[i];
        if (takes_rows_of(*record, i))
          operands[i] = roles_[id] == Role::kScores ? parts_[id].back() : slice(id, rows);
      }
      if (role_of(*record) == Role::kTotal) {
        add_to_total(*record, operands, rows.count, is_last);
        continue;
      }
      if (role_of(*record) == Role::kChoice) operands[1] = indices_within(operands[1], rows);
      Ints& parts = parts_[record->first_result()];
      parts.push_back(record->op() == Op::kReshape
                          ? operands.front()
                          : add(record->op(), record->words(),
                                with_rows(record->shape(), rows.count), operands));
      if (is_last && role_of(*record) != Role::kScores)
        add(Op::kConcatenate, encode(op::Concatenate{0}), record->shape(), parts, record);
    }
  }

  int64_t indices_within(int64_t indices, Rows rows) {
    const int64_t classes = slice(makers_.of(indices).operands()[1], rows);
    const int64_t numbers = add(Op::kIota, encode(op::Iota{0}), shape_of(classes), {});
    return add(Op::kConcatenate, encode(op::Concatenate{1}),
               with_rows(shape_of(indices), rows.count), Ints{numbers, classes});
  }

  // In the very pieces in which the whole product would be summed.
  void add_to_total(const Record& product, const Ints& factors, int64_t count, bool is_last) {
    Ints& totals = parts_[product.first_result()];
    const graph::Shape shape = product.shape();
    for (int64_t first = 0; first < count; first += rows_of_a_sum_) {
      const Rows rows{first, std::min(rows_of_a_sum_, count - first)};
      const int64_t left = slice(factors[0], rows);
      const int64_t right = slice(factors[1], rows);
      if (totals.empty()) {
        totals.push_back(add(Op::kDot, product.words(), shape, Ints{left, right}));
        continue;
      }
      const Ints parameters =
          kernels::MatmulParameters{rows.count, Ints{1, shape.dims()[0]}, Ints{shape.dims()[1], 1}}
              .encode();
      totals.push_back(add(Op::kCustomCall,
                           encode(op::CustomCall{kernels::kAddMatmul, 1, parameters}), shape,
                           Ints{totals.back(), left, right},
                           is_last && first + rows.count == count ? &product : nullptr));
    }
  }

  std::span<const Record> records_;
  const kernels::Loops& loops_;
  Plan& plan_;
  Makers makers_;
  int64_t rows_, classes_, rows_of_a_sum_;
  // By their first results.
  std::vector<Role> roles_;
  // Those that have a role, in order.
  std::vector<const Record*> cut_;
  // For each of those, what stands for it in the blocks so far.
  std::unordered_map<int64_t, Ints> parts_;
  // The reshapes of whole operands that have more dims.
  std::unordered_map<int64_t, int64_t> matrices_;
  std::vector<Record> result_;
};

}  // namespace

std::vector<Record> with_scores_in_blocks(std::vector<Record> records, const kernels::Loops& loops,
                                          Plan& plan) {
  std::vector<Record> gradients;
  std::ranges::copy_if(records, std::back_inserter(gradients), is_large_gradient_of_a_loss);
  if (!gradients.empty()) records = with_transposes_in_products(records, plan);
  for (const Record& gradient : gradients) {
    std::vector<Record> in_blocks = Scores(records, gradient, loops, plan).in_blocks();
    if (!in_blocks.empty()) records = std::move(in_blocks);
  }
  return records;
}

}  // namespace lockstep::cpu::evaluator
