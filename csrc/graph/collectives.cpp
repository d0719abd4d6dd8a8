#include "graph/collectives.h"

namespace lockstep::graph {

Values collective(const op::Collective& call, const Value& operand, const Value& token) {
  using Kind = op::Collective::Kind;
  expect(operand.size() > 0, "a collective has something to send", {operand.shape()});
  Ints dims = operand.dims();
  if (call.kind == Kind::kAllGather) dims[0] = std::ssize(call.members);
  if (call.kind == Kind::kReduceScatter) dims[0] = 1;
  return Node::make_many(call, std::array{Shape(operand.dtype(), dims), token.shape()},
                         {operand, token});
}

std::vector<Node*> find_collectives(const Function& function) {
  std::vector<Node*> calls = postorder(function.effects);
  std::erase_if(calls, [](const Node* node) { return node->op != Op::kCollective; });
  return calls;
}

}  // namespace lockstep::graph
