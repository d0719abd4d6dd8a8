#include "stablehlo/scopes.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <stdexcept>
#include <unordered_set>

#include "graph/tiling.h"

namespace lockstep::stablehlo {
namespace {

using namespace graph;

// For each node, the start of the innermost loop that it is in, or null.
using Homes = std::unordered_map<const Node*, const Node*>;

Homes homes_by_dependence(std::span<Node* const> nodes) {
  // Loops are numbered by their ends, so of two that hold a node the inner has the lesser number.
  std::vector<const Node*> starts;
  std::unordered_map<const Node*, std::set<size_t>> loops_around;
  for (const Node* node : nodes) {
    if (node->op != Op::kLoopEnd) continue;
    loops_around[&start_of(*node)] = {starts.size()};
    starts.push_back(&start_of(*node));
  }
  Homes homes;
  size_t ended = 0;
  for (const Node* node : nodes) {
    std::set<size_t>& loops = loops_around[node];
    for (const Value& operand : node->operands) {
      const std::set<size_t>& others = loops_around[&operand.node()];
      loops.insert(others.begin(), others.end());
    }
    if (node->op == Op::kLoopEnd) loops.erase(ended++);
    homes[node] = loops.empty() ? nullptr : starts[*loops.begin()];
  }
  return homes;
}

std::unordered_set<const Node*> find_expansions(std::span<Node* const> nodes) {
  std::unordered_set<const Node*> found;
  const auto is_found = [&](const Value& value) { return found.contains(&value.node()); };
  for (const Node* node : nodes) {
    const Op op = node->op;
    const bool fuses = op == Op::kElementwise || op == Op::kCompare || op == Op::kReshape;
    if (op == Op::kIota || op == Op::kBroadcast ||
        (fuses && std::ranges::all_of(node->operands, is_found)))
      found.insert(node);
  }
  return found;
}

// What is made of broadcasts and counts costs nothing where it is used. Before the loop it would be
// a whole array. And the partitioner aborts if a manual value enters a loop, or is made apart from
// the mark that says how.
void move_to_users(std::span<Node* const> nodes, const Values& outputs, Homes& homes) {
  const std::unordered_set<const Node*> expansions = find_expansions(nodes);
  const std::unordered_set<const Node*> manual = find_manual(nodes);
  std::unordered_set<const Node*> marks;
  std::unordered_map<const Node*, std::set<const Node*>> used_in;
  const auto use = [&](const Values& values, const Node* home) {
    for (const Value& value : values) used_in[&value.node()].insert(home);
  };
  use(outputs, nullptr);
  for (const Node* node : std::views::reverse(nodes)) {
    const bool is_local = manual.contains(node);
    const bool moves = expansions.contains(node) || marks.contains(node) ||
                       (is_local && node->op != Op::kCollective);
    if (moves && used_in[node].size() == 1) homes[node] = *used_in[node].begin();
    if (is_local && used_in[node] != std::set{homes[node]}) {
      throw std::invalid_argument("a loop cannot share a manual value of " + node->shape().text() +
                                  " with the code around it. Write it in Python");
    }
    if (node->op == Op::kRetile && node->as<op::Retile>().kind == op::Retile::Kind::kToLocal)
      marks.insert(&node->operands.front().node());
    if (node->op == Op::kLoopEnd) {
      use(node->operands, &start_of(*node));
      use(start_of(*node).operands, homes[node]);
    } else if (node->op != Op::kLoopStart) {
      use(node->operands, homes[node]);
    }
  }
}

}  // namespace

Scopes scopes_of(const Function& function) {
  const std::vector<Node*> nodes = function.nodes();
  Homes homes;
  if (std::ranges::count(nodes, Op::kLoopEnd, &Node::op) > 0) {
    homes = homes_by_dependence(nodes);
    move_to_users(nodes, function.outputs, homes);
  }
  Scopes scopes;
  for (const Node* node : nodes) {
    if (node->op != Op::kParameter && node->op != Op::kLoopStart)
      scopes[homes.empty() ? nullptr : homes[node]].push_back(node);
  }
  return scopes;
}

}  // namespace lockstep::stablehlo
