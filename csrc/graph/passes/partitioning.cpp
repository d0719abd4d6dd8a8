#include "graph/passes/partitioning.h"

#include <algorithm>
#include <bit>
#include <map>
#include <unordered_set>

#include "graph/arithmetic.h"
#include "graph/passes/factors.h"

namespace lockstep::graph {
namespace {

bool counts_along(const Value& column, const Value& table, int64_t dim) {
  const Node* node = &column.node();
  if (node->op != Op::kReshape || node->operands[0].rank() + 1 != column.rank()) return false;
  node = &node->operands[0].node();
  return node->op == Op::kIota && node->as<op::Iota>().dim == dim &&
         column.dim(dim) == table.dim(dim);
}

template <class Indexing>
Values batched(const Node& node, Values operands) {
  auto how = node.as<Indexing>();
  const Node& stack = operands[1].node();
  if (stack.op != Op::kConcatenate) return rebuild(node, std::move(operands));
  Ints dims;
  Ints batch_dims;
  Values columns;
  for (size_t i = 0; i < how.dims.size(); ++i) {
    const bool is_batch = counts_along(stack.operands[i], operands[0], how.dims[i]);
    (is_batch ? batch_dims : dims).push_back(how.dims[i]);
    if (!is_batch) columns.push_back(stack.operands[i]);
  }
  if (columns.empty()) return rebuild(node, std::move(operands));
  std::ranges::sort(batch_dims);
  how.dims = dims;
  how.batch_dims = batch_dims;
  operands[1] = concatenate(columns, operands[1].rank() - 1);
  return {Node::make(how, node.shape(), std::move(operands))};
}

// Nothing, unless each part is a slice of the result.
Value joined_as(const Node& join, const Ints& dims) {
  const int64_t outer = product(IntSpan(join.shape().dims()).first(join.as<op::Concatenate>().dim));
  int64_t dim = 0;
  while (dim < std::ssize(dims) && product(IntSpan(dims).first(dim + 1)) <= outer) ++dim;
  if (dim == std::ssize(dims) || product(IntSpan(dims).first(dim)) != outer) return {};
  const int64_t slice_size = join.shape().size() / dims[dim];
  Values parts;
  for (const Value& part : join.operands) {
    if (part.size() % slice_size != 0) return {};
    Ints of_part = dims;
    of_part[dim] = part.size() / slice_size;
    parts.push_back(reshape(part, of_part));
  }
  return concatenate(parts, dim);
}

Value untransposed(const Value& x) {
  return x.node().op == Op::kTranspose ? untransposed(x.node().operands.front()) : x;
}

// Null unless the plan drops a split of that operand for one of a heavier operand.
const Tiling* tiling_to_move_to(const TilingGuesser& guesser, const Node& node, size_t index) {
  const TilingGuesser::Plan* plan = guesser.plan(node);
  const Value& operand = node.operands[index];
  const Tiling* held = guesser.tiling(operand);
  if (plan == nullptr || !plan->is_even || is_whole(held)) return nullptr;
  const Tiling* wanted = plan->tiling(plan->factors.operands[index]);
  const auto is_kept = [](const Split& from, const Split& to) {
    return from.count == 1 || from == to;
  };
  if (std::ranges::equal(held->splits, wanted->splits, is_kept)) return nullptr;
  const auto is_heavier = [&](const Value& other) {
    return guesser.weight(other) > guesser.weight(operand);
  };
  return std::ranges::any_of(node.operands, is_heavier) ? wanted : nullptr;
}

// The partitioner would spread manual tilings to whatever such an op shares with the others.
Values keep_manual_apart(const Node& node, Values operands,
                         const std::unordered_set<const Node*>& manual) {
  const auto is_local = [&](const Value& x) { return manual.contains(&x.node()); };
  const bool takes_manual = std::ranges::any_of(node.operands, is_local);
  if (node.op == Op::kRetile) {
    const auto [kind, tiling] = node.as<op::Retile>();
    if (kind != op::Retile::Kind::kIdentity || takes_manual == is_manual(tiling))
      return rebuild(node, std::move(operands));
    if (!takes_manual) return {to_local(operands.front(), nullptr)};
    throw std::invalid_argument("a manual value of " + node.shape().text() +
                                " was given a sharding, or written to a tensor that has one. "
                                "Call disable_manual_sharding on it first");
  }
  if (takes_manual && (node.op == Op::kLoopStart || node.op == Op::kLoopEnd))
    throw std::invalid_argument("a loop cannot carry a manual value. Write it in Python");
  for (size_t i = 0; takes_manual && i < operands.size(); ++i) {
    if (!is_local(node.operands[i])) operands[i] = to_local(operands[i], nullptr);
  }
  return rebuild(node, std::move(operands));
}

// The least and the greatest alternate.
Value extremes_of_all(const Value& local, int64_t devices) {
  const Split none = Split::none(devices);
  const Value table = to_global(reshape(local, Ints{1, local.size() / 2, 2}),
                                Tiling::of({{devices, range(0, devices)}, none, none}, devices),
                                Ints{devices, local.size() / 2, 2});
  const Values columns{reduce(Combiner::kMin, narrow(table, 2, 0, 1), Ints{0}),
                       reduce(Combiner::kMax, narrow(table, 2, 1, 1), Ints{0})};
  return tile(flatten(concatenate(columns, 1)), nullptr);
}

}  // namespace

Function batch_indexing(const Function& function) {
  return rewrite(function, [](const Node& node, Values operands) {
    if (node.op == Op::kGather) return batched<op::Gather>(node, std::move(operands));
    if (node.op == Op::kScatter) return batched<op::Scatter>(node, std::move(operands));
    return rebuild(node, std::move(operands));
  });
}

Function reshape_before_joining(const Function& function) {
  return rewrite(function, [](const Node& node, Values operands) {
    if (node.op == Op::kReshape && operands[0].node().op == Op::kConcatenate &&
        node.shape().rank() > operands[0].rank() && node.shape().size() > 0) {
      if (Value stack = joined_as(operands[0].node(), node.shape().dims())) return Values{stack};
    }
    return rebuild(node, std::move(operands));
  });
}

Function hide_fills(const Function& function) {
  std::map<std::pair<DType, int64_t>, Value> hidden;
  const auto hide = [&](const Value& x) {
    const Value& source = x.node().applies(Primitive::kConvert) ? x.node().operands.front() : x;
    if (source.node().op != Op::kConstant || !is_float(source.dtype())) return x;
    const int64_t word = source.node().as<op::Constant>().word;
    Value& number = hidden[{source.dtype(), word}];
    const auto narrow = std::bit_cast<uint32_t>(static_cast<float>(std::bit_cast<double>(word)));
    if (!number) number = scalar(source.dtype(), source.dtype() == DType::kF64 ? word : narrow);
    return convert(number, x.dtype());
  };
  Function result = rewrite(function, [&](const Node& node, Values operands) {
    // A known exponent becomes products.
    const bool fills = node.op == Op::kBroadcast || node.op == Op::kCompare ||
                       (node.op == Op::kElementwise && !node.applies(Primitive::kPower));
    if (fills && node.shape().rank() > 0) std::ranges::transform(operands, operands.begin(), hide);
    return rebuild(node, std::move(operands));
  });
  for (const auto& [bits, number] : hidden) result.scalars.push_back(number);
  return result;
}

bool is_split_weight(const Value& x) {
  const Node& node = x.node();
  if (node.applies(Primitive::kConvert) || node.op == Op::kTranspose)
    return is_split_weight(node.operands.front());
  return node.op == Op::kParameter && !is_whole(tiling_of(x)) && !is_manual(tiling_of(x));
}

Function regather_weights(const Function& function) {
  std::unordered_set<const Result*> used;
  return rewrite(function, [&](const Node& node, Values operands) {
    if (node.op == Op::kDot && is_split_weight(node.operands[1]) &&
        !used.insert(&untransposed(node.operands[1]).result()).second) {
      operands = Node::make_many(op::Barrier(),
                                 std::array{operands[0].shape(), operands[1].shape()}, operands);
    }
    return rebuild(node, std::move(operands));
  });
}

Function move_lighter_operands(const Function& function, int64_t devices) {
  const TilingGuesser guesser(function, devices);
  return rewrite(function, [&](const Node& node, Values operands) {
    for (size_t i = 0; node.op == Op::kElementwise && i < operands.size(); ++i) {
      if (const Tiling* wanted = tiling_to_move_to(guesser, node, i))
        operands[i] = tile(operands[i], wanted);
    }
    return rebuild(node, std::move(operands));
  });
}

Function settle_tilings(const Function& function, size_t outputs_of_key, int64_t devices) {
  std::vector<const Node*> tiled;
  for (const Node* node : function.nodes()) {
    if (given_tiling(*node) != nullptr) tiled.push_back(node);
  }
  const Ints dependents = find_dependents(function, tiled);
  const std::unordered_set<const Node*> manual = find_manual(function.nodes());
  Function result = rewrite(function, [&](const Node& node, Values operands) {
    return keep_manual_apart(node, std::move(operands), manual);
  });
  for (size_t i = 0; i < result.outputs.size(); ++i) {
    Value& output = result.outputs[i];
    if (output.node().op == Op::kRetile) continue;
    const bool is_local = manual.contains(&function.outputs[i].node());
    if (is_local && i >= outputs_of_key) {
      output = extremes_of_all(output, devices);
    } else if (is_local) {
      output = tile(output, Tiling::manual());
    } else if (i >= outputs_of_key || dependents[i] < 0 || output.node().op == Op::kParameter) {
      output = tile(output, tiling_of(output));
    } else if (result.outputs.size() == 1) {
      // If the compiler found that it is a parameter, that would lose its tiling.
      output = barrier(output);
    }
  }
  return result;
}

}  // namespace lockstep::graph
