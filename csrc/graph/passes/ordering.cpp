#include "graph/passes/ordering.h"

#include "graph/arithmetic.h"
#include "graph/collectives.h"

namespace lockstep::graph {

Function order_by_data(const Function& function) {
  if (find_collectives(function).empty()) return function;
  const Value truth = scalar(DType::kBool, 1);
  Function result = rewrite(function, [&](const Node& node, Values operands) {
    if (node.op == Op::kToken) return Values{truth};
    if (node.op != Op::kCollective) return rebuild(node, std::move(operands));
    const Value& before = operands[1];
    const Value received = node.remake(node.shape(), {select(before, operands[0], 0)});
    const Value witness = reshape(narrow(flatten(received), 0, 0, 1), {});
    return Values{received, before | (witness == 0)};
  });
  result.scalars.push_back(truth);
  result.outputs.push_back(flatten(result.effects.front()));
  result.effects.clear();
  return result;
}

}  // namespace lockstep::graph
