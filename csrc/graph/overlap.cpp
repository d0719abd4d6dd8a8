#include "graph/overlap.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>

namespace lockstep::graph {
namespace {

bool is_effect(const Node& node) {
  return node.op == Op::kCustomCall && node.results().back().shape.dtype() == DType::kToken;
}

bool is_work(const Node& node) {
  return !node.operands.empty() && node.op != Op::kReshape && !is_effect(node);
}

// The calls form a chain, so a node is independent of a run of them: from `first` up to `end`.
struct Window {
  size_t first = 0;
  size_t end = SIZE_MAX;
};

}  // namespace

Function mark_overlaps(const Function& function) {
  if (function.effects.empty()) return function;
  const std::vector<Node*> nodes = function.nodes();
  std::unordered_map<const Node*, Window> windows;
  size_t calls = 0;
  for (const Node* node : nodes) {
    Window& window = windows[node];
    for (const Value& operand : node->operands)
      window.first = std::max(window.first, windows[&operand.node()].first);
    if (is_effect(*node)) {
      window.end = calls;
      window.first = ++calls;
    }
  }
  std::vector<bool> overlaps(calls);
  for (const Node* node : std::views::reverse(nodes)) {
    const size_t end = std::min(windows[node].end, calls);
    for (const Value& operand : node->operands) {
      Window& earlier = windows[&operand.node()];
      earlier.end = std::min(earlier.end, end);
    }
    if (const size_t first = windows[node].first; is_work(*node) && first < end)
      std::fill_n(overlaps.begin() + static_cast<ptrdiff_t>(first), end - first, true);
  }
  auto next = overlaps.begin();
  return rewrite(function, [&](const Node& node, Values operands) {
    Values results = rebuild(node, std::move(operands));
    if (is_effect(node)) results.front().node().attributes.push_back(*next++ ? 1 : 0);
    return results;
  });
}

}  // namespace lockstep::graph
