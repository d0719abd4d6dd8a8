#include "graph/passes/overlap.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>

namespace lockstep::graph {
namespace {

bool is_effect(const Node& node) { return node.op == Op::kCustomCall && node.has_effect(); }

bool is_work(const Node& node) {
  return !node.operands.empty() && node.op != Op::kReshape && !is_effect(node);
}

// The calls form a chain, so a node is independent of a run of them: from `first` up to `end`.
struct Window {
  size_t first = 0;
  size_t end = SIZE_MAX;
};

}  // namespace

std::unordered_set<const Node*> find_overlapping_calls(const Function& function) {
  if (function.effects.empty()) return {};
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
  std::unordered_set<const Node*> found;
  auto next = overlaps.begin();
  for (const Node* node : nodes) {
    if (is_effect(*node) && *next++) found.insert(node);
  }
  return found;
}

}  // namespace lockstep::graph
