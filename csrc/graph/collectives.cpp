#include "graph/collectives.h"

#include "encoding/words.h"
#include "graph/arithmetic.h"

namespace lockstep::graph {

Collective Collective::of(const Node& node) {
  encoding::Reader reader(node.attributes);
  return {.kind = reader.take<Kind>(),
          .combiner = reader.take<Combiner>(),
          .members = reader.take_list(),
          .pairs = reader.take_list(),
          .description = reader.take_list<std::string>(),
          .timeout = reader.take<std::chrono::milliseconds>()};
}

Values Collective::apply(const Value& operand, const Value& token) const {
  expect(operand.size() > 0, "a collective has something to send", {operand.shape()});
  Ints dims = operand.dims();
  if (kind == Kind::kAllGather) dims[0] = std::ssize(members);
  if (kind == Kind::kReduceScatter) dims[0] = 1;

  encoding::Writer writer;
  writer.put(kind, combiner);
  writer.put_list(members);
  writer.put_list(pairs);
  writer.put_list(description);
  writer.put(timeout.count());
  return Node::make_many(Op::kCollective, std::array{Shape(operand.dtype(), dims), token.shape()},
                         {operand, token}, std::move(writer.words));
}

std::vector<Node*> find_collectives(const Function& function) {
  std::vector<Node*> calls = postorder(function.effects);
  std::erase_if(calls, [](const Node* node) { return node->op != Op::kCollective; });
  return calls;
}

Function order_by_data(const Function& function) {
  const Value truth = scalar(DType::kBool, 1);
  Function result = rewrite(function, [&](const Node& node, Values operands) {
    if (node.op == Op::kToken) return Values{truth};
    if (node.op != Op::kCollective) return rebuild(node, std::move(operands));
    const Value& before = operands[1];
    const Value received = Node::make(node.op, node.results().front().shape,
                                      {select(before, operands[0], 0)}, node.attributes);
    const Value witness = reshape(narrow(flatten(received), 0, 0, 1), {});
    return Values{received, before | (witness == 0)};
  });
  result.scalars.push_back(truth);
  result.outputs.push_back(flatten(result.effects.front()));
  result.effects.clear();
  return result;
}

}  // namespace lockstep::graph
