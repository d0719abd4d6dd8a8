#include "graph/function.h"

#include <unordered_map>

namespace lockstep::graph {
namespace {

void hand_down_origin(const Node& replaced, uint64_t since, const Values& results) {
  for (const Value& result : results) {
    Node& node = result.node();
    if (node.birth < since || node.origin >= 0) continue;
    node.origin = replaced.origin;
    hand_down_origin(replaced, since, node.operands);
  }
}

}  // namespace

std::vector<Node*> Function::nodes() const {
  Values roots = effects;
  roots.insert(roots.end(), outputs.begin(), outputs.end());
  return postorder(roots);
}

Values rebuild(const Node& node, Values operands) {
  return Node::restore(node.op, node.words(), node.shapes(), std::move(operands));
}

Function rewrite(const Function& function, const Rewriter& rewriter) {
  std::unordered_map<const Result*, Value> replacements;
  const auto replaced = [&](Values values) {
    for (Value& value : values) {
      const auto found = replacements.find(&value.result());
      if (found != replacements.end()) value = found->second;
    }
    return values;
  };
  for (const Node* node : function.nodes()) {
    if (node->op == Op::kParameter) continue;
    const uint64_t since = Node::now();
    const Values results = rewriter(*node, replaced(node->operands));
    if (node->origin >= 0) hand_down_origin(*node, since, results);
    for (size_t i = 0; i < results.size(); ++i) replacements[&node->results()[i]] = results[i];
  }
  return {function.parameters,        function.donated,           replaced(function.scalars),
          replaced(function.outputs), replaced(function.effects), function.scalar_bits};
}

Ints find_dependents(const Function& function, std::span<const Node* const> sources) {
  std::unordered_map<const Node*, int64_t> source_of;
  for (int64_t i = 0; i < std::ssize(sources); ++i) source_of.emplace(sources[i], i);
  const auto source = [&](const Value& value) -> int64_t {
    const auto found = source_of.find(&value.node());
    return found == source_of.end() ? -1 : found->second;
  };
  for (const Node* node : function.nodes()) {
    for (const Value& operand : node->operands) {
      if (const int64_t found = source(operand); found >= 0) source_of.emplace(node, found);
    }
  }
  Ints dependents;
  for (const Value& output : function.outputs) dependents.push_back(source(output));
  for (const Value& effect : function.effects) dependents.push_back(source(effect));
  return dependents;
}

}  // namespace lockstep::graph
