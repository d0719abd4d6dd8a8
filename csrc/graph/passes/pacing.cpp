#include "graph/passes/pacing.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "graph/arithmetic.h"

namespace lockstep::graph {
namespace {

bool is_gather(const Node* node) {
  return node->op == Op::kCollective &&
         node->as<op::Collective>().kind == op::Collective::Kind::kAllGather;
}

bool is_product(const Node* node) { return node->op == Op::kDot || node->op == Op::kConvolution; }

// For each gather that a product uses, the place among the nodes of the last product that the first
// such needs, or -1. That one cannot depend on the gather.
std::unordered_map<const Node*, int64_t> find_paces(std::span<Node* const> nodes) {
  struct Sources {
    int64_t last_product = -1;
    // Those that no product has used yet.
    std::set<const Node*> gathers;
    // The starts of the loops that it is in. Nothing outside may wait for a product in there.
    std::set<const Node*> loops;
  };
  std::unordered_map<const Node*, Sources> sources;
  std::unordered_map<const Node*, int64_t> paces;
  for (int64_t place = 0; place < std::ssize(nodes); ++place) {
    const Node* node = nodes[place];
    Sources own;
    for (const Value& operand : node->operands) {
      if (operand.dtype() == DType::kToken) continue;
      const Sources& earlier = sources[&operand.node()];
      own.loops.insert(earlier.loops.begin(), earlier.loops.end());
      own.last_product = std::max(own.last_product, earlier.last_product);
      std::ranges::copy_if(earlier.gathers, std::inserter(own.gathers, own.gathers.end()),
                           [&](const Node* gather) { return !paces.contains(gather); });
    }
    if (node->op == Op::kLoopStart) own.loops.insert(node);
    if (node->op == Op::kLoopEnd) own.loops.erase(&node->operands.front().node());
    if (is_gather(node)) own.gathers.insert(node);
    if (is_product(node)) {
      for (const Node* gather : std::exchange(own.gathers, {})) paces[gather] = own.last_product;
      if (own.loops.empty()) own.last_product = place;
    }
    sources[node] = std::move(own);
  }
  return paces;
}

}  // namespace

Function pace_gathers(const Function& function) {
  if (std::ranges::count_if(function.nodes(), is_gather) < 2) return function;
  // A product may come after the gather's first users, so the copy's operands are changed in place.
  Function result = rewrite(function, rebuild);
  const std::vector<Node*> nodes = result.nodes();
  const auto paces = find_paces(nodes);
  const Value truth = result.scalars.emplace_back(scalar(DType::kBool, 1));
  std::unordered_map<const Node*, Value> paced;
  for (Node* node : nodes) {
    for (Value& operand : node->operands) {
      const auto pace = paces.find(&operand.node());
      if (pace == paces.end() || pace->second < 0 || operand.dtype() == DType::kToken) continue;
      const Value product = Value::lock(nodes[pace->second]->results().front());
      if (product.size() == 0) continue;
      Value& later = paced[pace->first];
      const Value first = reshape(narrow(flatten(product), 0, 0, 1), {});
      if (!later) later = select(truth | (first == 0), operand, 0);
      operand = later;
    }
  }
  return result;
}

}  // namespace lockstep::graph
