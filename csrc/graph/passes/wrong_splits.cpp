#include "graph/passes/wrong_splits.h"

#include <algorithm>
#include <limits>

#include "graph/arithmetic.h"
#include "graph/passes/per_device.h"

namespace lockstep::graph {
namespace {

Value keeping_nan(const Node& reduction, const Values& operands) {
  const auto [combiner, dims] = reduction.as<op::Reduce>();
  Value result = rebuild(reduction, operands).front();
  if (!is_float(result.dtype()) || (combiner != Combiner::kMax && combiner != Combiner::kMin))
    return result;
  return select(reduce(Combiner::kMax, is_nan(operands.front()), dims),
                std::numeric_limits<double>::quiet_NaN(), result);
}

// The partitioner aborts if it has to pad indices, unless they have 32 bits.
Value paddable(const Value& indices, const Value& table) {
  return std::ranges::max(table.dims()) <= INT32_MAX ? convert(indices, DType::kI32)
                                                     : tile(indices, nullptr);
}

Value run_whole(const Node& node, Values operands) {
  for (Value& operand : operands) operand = tile(operand, nullptr);
  return tile(rebuild(node, std::move(operands)).front(), nullptr);
}

// Leaves the partitioner nothing to choose.
Value run_as_planned(const Node& node, Values operands, const TilingGuesser& guesser) {
  const TilingGuesser::Plan* plan = guesser.plan(node);
  if (plan == nullptr) return run_whole(node, std::move(operands));
  for (size_t i = 0; i < operands.size(); ++i) {
    const Tiling* held = guesser.tiling(node.operands[i]);
    const Tiling* wanted = plan->tiling(plan->factors.operands[i]);
    // An operand moves only here. A weight would otherwise be gathered before it is narrowed.
    if (!is_whole(held) && held != wanted) operands[i] = tile(operands[i], held);
    operands[i] = tile(operands[i], wanted);
  }
  return tile(rebuild(node, std::move(operands)).front(), plan->tiling(plan->factors.results[0]));
}

// Whether it has fewer dims than its operand, and yet divides one of those. If that dim is split
// unevenly, the partitioner reads past the end of a list.
bool is_dividing_reshape(const Node& node) {
  if (node.op != Op::kReshape || node.shape().rank() >= node.operands[0].rank()) return false;
  const IntSpan before = node.operands[0].dims(), after = node.shape().dims();
  for (size_t i = 0; i < before.size(); ++i) {
    for (size_t j = 0; j < after.size(); ++j) {
      if (before[i] > after[j] && product(before.first(i)) == product(after.first(j))) return true;
    }
  }
  return false;
}

Value reshape_safely(const Node& node, Values operands, const TilingGuesser& guesser) {
  const TilingGuesser::Plan* plan = guesser.plan(node);
  const bool is_uneven = plan != nullptr && !plan->is_even, is_dividing = is_dividing_reshape(node);
  if (is_uneven && is_dividing) return run_whole(node, std::move(operands));
  if (is_uneven || is_dividing) return run_as_planned(node, std::move(operands), guesser);
  return rebuild(node, std::move(operands)).front();
}

// The partitioner may make invalid slices if the result is wanted in another tiling.
Value gather_safely(const Node& node, Values operands, const TilingGuesser& guesser) {
  const TilingGuesser::Plan* plan = guesser.plan(node);
  // No guess follows the split of a dim of one element.
  if (std::ranges::count(IntSpan(operands[1].dims()).first(operands[1].rank() - 1), 1) > 0)
    operands[1] = tile(operands[1], plan ? plan->tiling(plan->factors.operands[1]) : nullptr);
  const Value rows = rebuild(node, std::move(operands)).front();
  return plan ? tile(rows, plan->tiling(plan->factors.results[0])) : rows;
}

// The padding of an uneven shard of indices may name row 0, which would then get the padding of the
// updates. And beside a batch, the parts of any split may be summed over the wrong devices. So
// indices that could be split in those ways are given a tiling that is not.
Values scatter_safely(const Node& node, Values operands, const TilingGuesser& guesser,
                      int64_t devices) {
  // A device that lacks the row writes its nearest one back. With one index that is a slice, which
  // the compiler would merge with a slice before it, and so read another row.
  if (operands[1].size() / operands[1].dims().back() <= devices) operands[0] = barrier(operands[0]);
  const IntSpan batch_dims = node.as<op::Scatter>().batch_dims;
  const Ints listed = other_dims(operands[1].rank() - 1, batch_dims);
  const auto suits = [&](int64_t dim, int64_t parts) {
    return batch_dims.empty() && operands[1].dim(dim) % parts == 0;
  };
  if (std::ranges::all_of(listed, [&](int64_t dim) { return suits(dim, devices); }))
    return rebuild(node, std::move(operands));
  std::optional<TilingGuesser::Plan> plan;
  if (const TilingGuesser::Plan* guessed = guesser.plan(node)) {
    plan = *guessed;
    std::erase_if(plan->splits, [&](const auto& split) {
      return std::ranges::count(listed, split.first) > 0 && !suits(split.first, split.second.count);
    });
  }
  for (const size_t i : {1, 2})
    operands[i] = tile(operands[i], plan ? plan->tiling(plan->factors.operands[i]) : nullptr);
  return rebuild(node, std::move(operands));
}

bool is_split_here(const Node& node) { return node.op == Op::kConvolution || node.op == Op::kFft; }

// The layout that a collective wants spreads to its neighbours, but not through a flat array.
Value row_major(const Value& x) { return reshape(barrier(reshape(x, Ints{x.size()})), x.dims()); }

Values resized(const Node& node, Values operands, std::span<const Shape> shapes) {
  if (node.op == Op::kFft) return {row_major(fft(row_major(operands.front())))};
  return Node::restore(node.op, node.words(), shapes, std::move(operands));
}

}  // namespace

Function avoid_wrong_splits(const Function& function, int64_t devices) {
  const Function split = call_per_device(function, devices, {nullptr, resized, is_split_here});
  const TilingGuesser guesser(split, devices);
  return rewrite(split, [&](const Node& node, Values operands) {
    const auto is_local = [&](const Value& operand) { return is_manual(guesser.tiling(operand)); };
    if (std::ranges::any_of(node.operands, is_local)) return rebuild(node, std::move(operands));
    if (node.op == Op::kGather || node.op == Op::kScatter)
      operands[1] = paddable(operands[1], operands[0]);
    if (node.op == Op::kGather) return Values{gather_safely(node, std::move(operands), guesser)};
    if (node.op == Op::kDot) return Values{run_as_planned(node, std::move(operands), guesser)};
    if (node.op == Op::kReshape) return Values{reshape_safely(node, std::move(operands), guesser)};
    if (node.op == Op::kReduce) return Values{keeping_nan(node, operands)};
    if (node.op == Op::kScatter &&
        node.as<op::Scatter>().combiner.value_or(Combiner::kSum) == Combiner::kSum)
      return scatter_safely(node, std::move(operands), guesser, devices);
    if (!is_split_here(node) && node.op != Op::kScatter) return rebuild(node, std::move(operands));
    return Values{run_whole(node, std::move(operands))};
  });
}

}  // namespace lockstep::graph
