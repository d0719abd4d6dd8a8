#include "graph/collectives.h"

#include "graph/arithmetic.h"

namespace lockstep::graph {
namespace {

template <class Items>
void append_list(Ints& words, const Items& items) {
  words.push_back(std::ssize(items));
  words.insert(words.end(), items.begin(), items.end());
}

template <class Items>
void take_list(IntSpan& words, Items& items) {
  const IntSpan list = words.subspan(1, words[0]);
  items.assign(list.begin(), list.end());
  words = words.subspan(1 + list.size());
}

}  // namespace

Collective Collective::of(const Node& node) {
  Collective call{.kind = static_cast<Kind>(node.attributes[0]),
                  .combiner = static_cast<Combiner>(node.attributes[1]),
                  .timeout = std::chrono::milliseconds(node.attributes[2])};
  IntSpan words = IntSpan(node.attributes).subspan(3);
  take_list(words, call.members);
  take_list(words, call.pairs);
  take_list(words, call.description);
  return call;
}

Values Collective::apply(Values operands, Value token) const {
  std::vector<Shape> shapes;
  for (const Value& operand : operands) {
    expect(operand.size() > 0, "a collective has something to send", {operand.shape()});
    Ints dims = operand.dims();
    if (kind == Kind::kAllGather) dims[0] = std::ssize(members);
    if (kind == Kind::kReduceScatter) dims[0] = 1;
    shapes.emplace_back(operand.dtype(), dims);
  }
  shapes.push_back(token.shape());
  operands.push_back(std::move(token));
  Ints attributes{static_cast<int64_t>(kind), static_cast<int64_t>(combiner), timeout.count()};
  append_list(attributes, members);
  append_list(attributes, pairs);
  append_list(attributes, description);
  return Node::make_many(Op::kCollective, shapes, std::move(operands), std::move(attributes));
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
    const Value before = std::move(operands.back());
    operands.pop_back();
    operands.front() = select(before, operands.front(), 0);
    std::vector<Shape> shapes;
    for (const Result& each : node.results().first(operands.size())) shapes.push_back(each.shape);
    Values results = Node::make_many(node.op, shapes, std::move(operands), node.attributes);
    const Value witness = reshape(narrow(flatten(results.front()), 0, 0, 1), {});
    results.push_back(before | (witness == 0));
    return results;
  });
  result.scalars.push_back(truth);
  result.outputs.push_back(flatten(result.effects.front()));
  result.effects.clear();
  return result;
}

}  // namespace lockstep::graph
