#include "graph/body.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "graph/arithmetic.h"

namespace lockstep::graph {
namespace {

using Copies = std::unordered_map<const Result*, Value>;

// The nodes that `roots` need, in the order they were made, without going past what `is_inner`
// refuses.
std::map<uint64_t, const Node*> nodes_within(const Values& roots,
                                             const std::function<bool(const Value&)>& is_inner) {
  std::map<uint64_t, const Node*> found;
  for (std::vector<const Values*> lists{&roots}; !lists.empty();) {
    const Values& values = *lists.back();
    lists.pop_back();
    for (const Value& value : values) {
      const Node& node = value.node();
      if (is_inner(value) && found.emplace(node.birth, &node).second)
        lists.push_back(&node.operands);
    }
  }
  return found;
}

void note(Copies& copies, const Node& node, const Values& results) {
  for (size_t i = 0; i < results.size(); ++i) copies.emplace(&node.results()[i], results[i]);
}

bool is_cheap(Op op) {
  using enum Op;
  return std::ranges::count(
             std::array{kScalar, kConstant, kIota, kElementwise, kCompare, kBitcast, kBroadcast,
                        kReshape, kTranspose, kReverse, kSlice, kDynamicSlice, kPad, kConcatenate,
                        kBarrier, kCheck, kRetile},
             op) > 0;
}

bool is_among(const Values& values, const Value& value) {
  return std::ranges::any_of(values,
                             [&](const Value& each) { return &each.result() == &value.result(); });
}

}  // namespace

Body::Body(const Values& inputs, const Values& outputs, uint64_t since, Values& captured,
           Checks checks) {
  Copies copies;
  const auto take = [&](const Value& value) {
    copies[&value.result()] = function_.parameters.emplace_back(parameter(value.shape()));
  };
  std::ranges::for_each(inputs, take);
  const auto copied = [&](Values values) {
    for (Value& value : values) {
      if (!copies.contains(&value.result())) take(captured.emplace_back(value));
      value = copies.at(&value.result());
    }
    return values;
  };
  const auto is_inner = [&](const Value& value) {
    return value.is_pending() && value.node().birth >= since && !copies.contains(&value.result());
  };
  Value has_passed = constant(DType::kBool, 1);
  for (const auto& [birth, node] : nodes_within(outputs, is_inner)) {
    if (node->has_effect())
      throw std::invalid_argument("the body of a loop on the device cannot call a collective");
    const Values operands = copied(node->operands);
    const bool is_taken_out = node->op == Op::kCheck && checks == Checks::kAsOutput;
    note(copies, *node, is_taken_out ? operands : rebuild(*node, operands));
    if (!is_taken_out) continue;
    const auto check = node->as<op::Check>();
    const Value& x = operands.front();
    const Value is_in_range = (x >= integer_constant(x.dtype(), check.lowest)) &
                              (x <= integer_constant(x.dtype(), check.highest));
    has_passed = has_passed & reduce(Combiner::kMin, is_in_range, range(0, x.rank()));
    has_checks_ = true;
  }
  function_.outputs = copied(outputs);
  if (checks == Checks::kAsOutput) function_.outputs.push_back(has_passed);

  int32_t id = 0;
  for (const Value& each : function_.parameters) each.result().id = id++;
  const auto is_computed = [](const Value& value) { return value.node().op != Op::kParameter; };
  for (const auto& [birth, node] : nodes_within(function_.outputs, is_computed)) {
    nodes_.push_back(node);
    for (Result& result : node->results()) result.id = id++;
  }
}

Values Body::operator()(const Values& given) const {
  expect(given.size() == function_.parameters.size(), "a body gets all its inputs");
  Values copies = given;
  const auto copied = [&](Values values) {
    for (Value& value : values) value = copies[value.result().id];
    return values;
  };
  for (const Node* node : nodes_)
    std::ranges::move(rebuild(*node, copied(node->operands)), std::back_inserter(copies));
  return copied(function_.outputs);
}

std::vector<Shape> Body::output_shapes() const {
  std::vector<Shape> shapes;
  for (const Value& output : function_.outputs) shapes.push_back(output.shape());
  shapes.pop_back();
  return shapes;
}

Values find_residuals(const Values& gradients, const Values& carried, const Values& at_hand,
                      uint64_t since, uint64_t backward) {
  Values residuals;
  std::unordered_set<const Result*> known;
  for (const Value& value : at_hand) known.insert(&value.result());
  nodes_within(gradients, [&](const Value& value) {
    const Node& node = value.node();
    if (!value.is_pending() || node.birth < since || known.contains(&value.result())) return false;
    if (node.birth >= backward || (is_cheap(node.op) && !is_among(carried, value))) return true;
    known.insert(&residuals.emplace_back(value).result());
    return false;
  });
  return residuals;
}

}  // namespace lockstep::graph
