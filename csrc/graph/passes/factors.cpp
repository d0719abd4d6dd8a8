#include "graph/passes/factors.h"

#include <algorithm>

namespace lockstep::graph {
namespace {

constexpr int64_t kUnsplit = Factors::kUnsplit;

bool has(IntSpan numbers, int64_t number) { return std::ranges::count(numbers, number) > 0; }

Factors without_operands(const Node& node) {
  Factors factors;
  for (const Value& operand : node.operands)
    factors.operands.emplace_back(operand.rank(), kUnsplit);
  factors.results.assign(node.results().size(), range(0, node.shape().rank()));
  return factors;
}

// Each dim of an operand that is as long as the result's runs with it.
Factors side_by_side(const Node& node) {
  Factors factors = without_operands(node);
  const Ints& dims = node.shape().dims();
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const Value& operand = node.operands[i];
    for (int64_t dim = 0; operand.rank() == std::ssize(dims) && dim < operand.rank(); ++dim) {
      if (operand.dim(dim) == dims[dim]) factors.operands[i][dim] = dim;
    }
  }
  return factors;
}

// `places` has the result's dim, or kUnsplit, for each of the first operand's.
Factors moving(const Node& node, IntSpan places) {
  Factors factors = without_operands(node);
  for (size_t dim = 0; dim < places.size(); ++dim) {
    if (node.operands.front().dims()[dim] > 1) factors.operands.front()[dim] = places[dim];
  }
  return factors;
}

Factors of_reduce(const Node& node) {
  Factors factors = without_operands(node);
  const int64_t rank = node.operands.front().rank();
  factors.operands.front() = range(0, rank);
  factors.results = {other_dims(rank, node.as<op::Reduce>().dims)};
  return factors;
}

Factors of_dot(const Node& node) {
  const auto [batch_rank, left_dim, right_dim, precision] = node.as<op::Dot>();
  const int64_t depth = node.shape().rank();
  const int64_t left_end = node.operands[0].rank() - 1;
  Ints left = range(0, left_end);
  Ints right = joined(range(0, batch_rank), range(left_end, depth));
  left.insert(left.begin() + left_dim, depth);
  right.insert(right.begin() + right_dim, depth);
  return {{left, right}, {range(0, depth)}};
}

Factors of_fft(const Node& node) {
  const Ints rows = joined(range(0, node.shape().rank() - 1), Ints{kUnsplit});
  return {{rows}, {rows}};
}

Factors of_convolution(const Node& node) {
  Factors factors = without_operands(node);
  const bool sums_samples = node.as<op::Convolution>().unknown == Unknown::kWeight;
  const int64_t samples = sums_samples ? node.shape().rank() : 0;
  factors.operands[0][0] = samples;
  if (sums_samples) factors.operands[1][0] = samples;
  return factors;
}

// The factors of a gather's two operands, which are numbered as the dims of its result.
std::vector<Ints> of_indexing(const Node& node, IntSpan dims, IntSpan batch_dims) {
  const int64_t index_rank = node.operands[1].rank() - 1;
  Ints table;
  int64_t next = index_rank;
  for (int64_t dim = 0; dim < node.operands[0].rank(); ++dim) {
    if (has(batch_dims, dim)) {
      table.push_back(dim);
    } else {
      table.push_back(has(dims, dim) ? kUnsplit : next++);
    }
  }
  return {table, joined(range(0, index_rank), Ints{kUnsplit})};
}

std::optional<Factors> factors_of(const Node& node) {
  switch (node.op) {
    case Op::kElementwise:
    case Op::kCompare:
    case Op::kCheck:
    case Op::kSlice:
    case Op::kDynamicSlice:
    case Op::kDynamicUpdateSlice:
    case Op::kPad:
    case Op::kConcatenate:
    case Op::kReverse:
    case Op::kBitcast:
    case Op::kSort: return side_by_side(node);
    case Op::kBroadcast: return moving(node, node.as<op::Broadcast>().placement);
    case Op::kTranspose:
      return moving(node, inverse_permutation(node.as<op::Transpose>().permutation));
    case Op::kReshape:
      return moving(node, dims_after_reshape(node.operands[0].dims(), node.shape().dims()));
    case Op::kReduce: return of_reduce(node);
    case Op::kDot: return of_dot(node);
    case Op::kFft: return of_fft(node);
    case Op::kConvolution: return of_convolution(node);
    case Op::kGather: {
      const auto [dims, batch_dims] = node.as<op::Gather>();
      return Factors{of_indexing(node, dims, batch_dims), {range(0, node.shape().rank())}, 1};
    }
    case Op::kScatter: {
      const auto [combiner, dims, batch_dims] = node.as<op::Scatter>();
      std::vector<Ints> operands = of_indexing(node, dims, batch_dims);
      operands.push_back(range(0, node.operands[2].rank()));
      return Factors{operands, {operands.front()}};
    }
    default: return std::nullopt;
  }
}

// The operand that result `index` merely stands for, if there is one.
const Value* passed_on(const Node& node, size_t index) {
  if (node.op == Op::kLoopEnd) return &node.operands[index + 1];
  return node.op == Op::kLoopStart || node.op == Op::kBarrier ? &node.operands[index] : nullptr;
}

bool divides_factor(const Node& node, const Factors& factors, int64_t factor, int64_t count) {
  const auto divides = [&](IntSpan numbers, Shape shape) {
    const auto found = std::ranges::find(numbers, factor);
    return found == numbers.end() || shape.dims()[found - numbers.begin()] % count == 0;
  };
  bool all = true;
  for (size_t i = 0; i < node.operands.size(); ++i)
    all = all && divides(factors.operands[i], node.operands[i].shape());
  for (size_t i = 0; i < node.results().size(); ++i)
    all = all && divides(factors.results[i], node.results()[i].shape);
  return all;
}

// A reshape keeps the uneven split of a dim that it merges or divides, by moving the tiles' ends.
bool takes_uneven(const Node& node, const Factors& factors, int64_t factor) {
  if (node.op != Op::kReshape)
    return node.op != Op::kCustomCall && node.op != Op::kPluginCall && node.op != Op::kFft;
  const Ints& given = factors.operands.front();
  const int64_t before = node.operands[0].dim(std::ranges::find(given, factor) - given.begin());
  const int64_t after = node.shape().dims()[factor];
  return before % after == 0 || after % before == 0;
}

}  // namespace

const Tiling* TilingGuesser::Plan::tiling(IntSpan dims) const {
  std::vector<Split> each;
  for (const int64_t factor : dims)
    each.push_back(splits.contains(factor) ? splits.at(factor) : Split::none(devices));
  return Tiling::of(std::move(each), devices);
}

Split TilingGuesser::Plan::lacking(IntSpan dims) const {
  Split joint = Split::none(devices);
  for (const auto& [factor, split] : splits) {
    if (!has(dims, factor)) joint = joint.then(split);
  }
  return joint;
}

TilingGuesser::TilingGuesser(const Function& function, int64_t devices, CallFactors call_factors)
    : devices_(devices), call_factors_(call_factors) {
  for (const Node* node : function.nodes()) visit(*node);
}

const TilingGuesser::Plan* TilingGuesser::plan(const Node& node) const {
  const auto found = plans_.find(&node);
  return found != plans_.end() ? &found->second : nullptr;
}

const Tiling* TilingGuesser::tiling(const Value& x) const { return guess(x).tiling; }

TilingGuesser::Guess TilingGuesser::guess(const Value& x) const {
  const auto found = guesses_.find(&x.result());
  return found != guesses_.end() ? found->second : Guess();
}

void TilingGuesser::visit(const Node& node) {
  const std::span<Result> results = node.results();
  if (node.op == Op::kParameter || node.op == Op::kRetile) {
    guesses_[results.data()] = {given_tiling(node), node.shape().size()};
    return;
  }
  if (std::ranges::any_of(node.operands, [&](const Value& x) { return is_manual(tiling(x)); })) {
    for (const Result& result : results) guesses_[&result] = {Tiling::manual()};
    return;
  }
  if (passed_on(node, 0) != nullptr) {
    for (size_t i = 0; i < results.size(); ++i) guesses_[&results[i]] = guess(*passed_on(node, i));
    return;
  }
  const bool is_call = node.op == Op::kCustomCall || node.op == Op::kPluginCall;
  std::optional<Factors> factors =
      is_call && call_factors_ != nullptr ? call_factors_(node) : factors_of(node);
  if (!factors) return;
  int64_t weight = node.shape().size();
  if (node.op == Op::kElementwise || node.op == Op::kCompare || node.op == Op::kBroadcast ||
      node.op == Op::kConcatenate) {
    const auto heaviest = std::ranges::max_element(
        node.operands, {}, [&](const Value& operand) { return guess(operand).weight; });
    factors->leader = heaviest - node.operands.begin();
    weight = guess(*heaviest).weight;
  }
  Plan plan = choose(node, std::move(*factors));
  if (plan.splits.empty()) return;
  for (size_t i = 0; i < results.size(); ++i)
    guesses_[&results[i]] = {plan.tiling(plan.factors.results[i]), weight};
  plans_.emplace(&node, std::move(plan));
}

// Splits that need no operand to move come first, and then those that need no sum.
TilingGuesser::Plan TilingGuesser::choose(const Node& node, Factors factors) const {
  std::vector<std::pair<int64_t, Split>> offers;
  for (size_t turn = 0; turn < node.operands.size(); ++turn) {
    const size_t i = (factors.leader + turn) % node.operands.size();
    const Tiling* given = tiling(node.operands[i]);
    for (size_t dim = 0; given != nullptr && dim < given->splits.size(); ++dim) {
      if (given->splits[dim].count > 1 && factors.operands[i][dim] != kUnsplit)
        offers.emplace_back(factors.operands[i][dim], given->splits[dim]);
    }
  }
  Plan plan{std::move(factors), {}, devices_};
  Split joint = Split::none(devices_);
  const auto accept = [&](auto is_wanted) {
    for (const auto& offer : offers) {
      const auto& [factor, split] = offer;
      if (!is_wanted(offer) || plan.splits.contains(factor) || !joint.then(split).is_fair())
        continue;
      if (!divides_factor(node, plan.factors, factor, split.count)) {
        if (!takes_uneven(node, plan.factors, factor)) continue;
        plan.is_even = false;
      }
      joint = joint.then(split);
      plan.splits.emplace(offer);
    }
  };
  accept([&](const auto& offer) { return std::ranges::count(offers, offer) > 1; });
  accept([&](const auto& offer) { return has(plan.factors.results.front(), offer.first); });
  accept([](const auto& /*offer*/) { return true; });
  return plan;
}

}  // namespace lockstep::graph
