#include "runtime/diagnosis/difference.h"

#include <algorithm>
#include <optional>

#include "stablehlo/sharding.h"

namespace lockstep::runtime {
namespace {

using namespace graph;
using std::to_string;

struct Decoded {
  explicit Decoded(const Key& key) : function(decode(key)), nodes(function.nodes()) {
    std::erase_if(nodes, [](const Node* node) {
      return node->op == Op::kParameter || node->op == Op::kScalar;
    });
  }

  Function function;
  std::vector<Node*> nodes;
};

// Whether two nodes differ in no more than their numbers.
bool is_same_op(const Node* a, const Node* b) {
  if (a->op != b->op) return false;
  switch (a->op) {
    case Op::kElementwise:
    case Op::kCompare: return a->words() == b->words();
    case Op::kReduce: return a->as<op::Reduce>().combiner == b->as<op::Reduce>().combiner;
    case Op::kScatter: return a->as<op::Scatter>().combiner == b->as<op::Scatter>().combiner;
    case Op::kCheck: return a->as<op::Check>().text == b->as<op::Check>().text;
    case Op::kCustomCall: return a->as<op::CustomCall>().target == b->as<op::CustomCall>().target;
    default: return true;
  }
}

// The share of the ops that are the same from the start and from the end, then of their shapes.
std::pair<double, int64_t> similarity(const Decoded& a, const Decoded& b) {
  const auto front = std::ranges::mismatch(a.nodes, b.nodes, is_same_op).in1 - a.nodes.begin();
  const auto back = std::mismatch(a.nodes.rbegin(), a.nodes.rend() - front, b.nodes.rbegin(),
                                  b.nodes.rend() - front, is_same_op)
                        .first -
                    a.nodes.rbegin();
  int64_t same_shapes = 0;
  for (int64_t i = 0; i < front; ++i)
    same_shapes += a.nodes[i]->shape() == b.nodes[i]->shape() ? 1 : 0;
  return {static_cast<double>(front + back) /
              static_cast<double>(std::max({a.nodes.size(), b.nodes.size(), size_t{1}})),
          same_shapes};
}

std::string name_of(const Node* node) {
  switch (node->op) {
    case Op::kElementwise: return std::string(name(node->as<op::Elementwise>().primitive));
    case Op::kCustomCall: {
      const std::string target = node->as<op::CustomCall>().target;
      return target.substr(target.find('.') + 1);
    }
    case Op::kPluginCall: return node->as<op::PluginCall>().target;
    case Op::kLoopStart:
    case Op::kLoopEnd: return "a loop";
    case Op::kConstant: return "a constant";
    case Op::kCompare: return "a comparison";
    case Op::kReduce: return "a reduction";
    case Op::kDot: return "a matrix product";
    case Op::kConvolution: return "a convolution";
    case Op::kCollective: return "a collective";
    case Op::kRetile: return "a sharding";
    case Op::kSlice:
    case Op::kStrided:
    case Op::kDynamicSlice: return "a slice";
    case Op::kGather:
    case Op::kScatter: return "indexing";
    default: return "a rearrangement";
  }
}

std::string sharding_of(const Value& input) {
  return tiling_of(input) != nullptr ? stablehlo::sharding(tiling_of(input)) : "open";
}

std::string compare(const Decoded& was, const Decoded& now) {
  const Values& old_inputs = was.function.parameters;
  const Values& inputs = now.function.parameters;
  for (size_t i = 0; inputs.size() == old_inputs.size() && i < inputs.size(); ++i) {
    if (inputs[i].shape() != old_inputs[i].shape())
      return "input " + to_string(i) + " was " + old_inputs[i].shape().text() + ", now " +
             inputs[i].shape().text();
    if (tiling_of(inputs[i]) != tiling_of(old_inputs[i]))
      return "the sharding of input " + to_string(i) + " was " + sharding_of(old_inputs[i]) +
             ", now " + sharding_of(inputs[i]);
  }
  const bool is_as_long = was.nodes.size() == now.nodes.size();
  for (size_t i = 0; i < std::min(was.nodes.size(), now.nodes.size()); ++i) {
    const Node* a = was.nodes[i];
    const Node* b = now.nodes[i];
    const std::string op = "op " + to_string(i);
    if (!is_same_op(a, b)) {
      const std::string change = op + " was " + name_of(a) + ", now " + name_of(b);
      return is_as_long ? change
                        : "it had " + to_string(was.nodes.size()) + " ops, now " +
                              to_string(now.nodes.size()) + ", and " + change;
    }
    if (a->shape() != b->shape())
      return op + " (" + name_of(a) + ") gave " + a->shape().text() + ", now " + b->shape().text();
    if (is_as_long && a->words() != b->words())
      return "a number in " + op + " (" + name_of(a) + ") has changed";
  }
  if (!is_as_long)
    return "it had " + to_string(was.nodes.size()) + " ops, now " + to_string(now.nodes.size());
  if (was.function.outputs.size() != now.function.outputs.size() ||
      was.function.donated != now.function.donated)
    return "the ops are the same, but other tensors are still in use afterwards";
  return "the ops are the same, but take other tensors";
}

}  // namespace

std::string describe_difference(const Key& key, std::span<const Key* const> earlier) {
  const Decoded now(key);
  std::optional<Decoded> nearest;
  for (const Key* other : earlier) {
    Decoded candidate(*other);
    if (!nearest || similarity(candidate, now) > similarity(*nearest, now))
      nearest = std::move(candidate);
  }
  return nearest ? compare(*nearest, now) : "it is the first program";
}

}  // namespace lockstep::runtime
