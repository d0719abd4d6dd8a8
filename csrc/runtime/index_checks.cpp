#include "runtime/index_checks.h"

#include <stdexcept>

#include "graph/builder.h"

namespace lockstep::runtime {

std::exception_ptr IndexCheck::verdict(int64_t least, int64_t greatest) const {
  if (least >= lowest && greatest <= highest) return nullptr;
  return std::make_exception_ptr(std::out_of_range(
      std::string(op) + ": index " + std::to_string(least < lowest ? least : greatest) +
      " is out of bounds for a dimension of size " + std::to_string(highest + 1) +
      ". Ops on xla tensors run later than they are called, so look before this line."));
}

std::vector<const graph::Node*> find_index_checks(const graph::Function& function) {
  std::vector<const graph::Node*> checks;
  for (const graph::Node* node : function.nodes()) {
    if (node->op == graph::Op::kCheckIndex) checks.push_back(node);
  }
  return checks;
}

graph::Function lower_index_checks(const graph::Function& function) {
  graph::Values extremes;
  graph::Function result = rewrite(function, [&](const graph::Node& node, graph::Values operands) {
    if (node.op != graph::Op::kCheckIndex) return rebuild(node, std::move(operands));
    const graph::Value indices = flatten(operands.front());
    for (const auto combiner : {graph::Combiner::kMin, graph::Combiner::kMax}) {
      extremes.push_back(flatten(reduce(combiner, indices, graph::Ints{0})));
    }
    return operands;
  });
  if (!extremes.empty()) result.outputs.push_back(concatenate(extremes, 0));
  return result;
}

}  // namespace lockstep::runtime
