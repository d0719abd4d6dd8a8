#include "graph/passes/strided_views.h"

#include "graph/view_positions.h"

namespace lockstep::graph {

Function spell_out_strided_views(const Function& function) {
  return rewrite(function, [](const Node& node, Values operands) -> Values {
    if (node.op != Op::kStrided) return rebuild(node, std::move(operands));
    return {gather_strided(operands[0], operands[1], node.as<op::Strided>(), node.shape().dims())};
  });
}

}  // namespace lockstep::graph
