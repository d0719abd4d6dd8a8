#include "graph/loop.h"

#include <map>
#include <unordered_map>

#include "graph/arithmetic.h"
#include "graph/function.h"

namespace lockstep::graph {
namespace {

Values make_loop(op::LoopEnd end, const Values& initial, const LoopBody& body) {
  Values first{integer_constant(DType::kI64, 0)};
  first.insert(first.end(), initial.begin(), initial.end());
  std::vector<Shape> shapes;
  for (const Value& value : first) shapes.push_back(value.shape());
  const Values start = Node::make_many(op::LoopStart(), shapes, std::move(first));

  const Value& index = start.front();
  const Values next = body(index, {start.begin() + 1, start.end()});
  expect(next.size() == initial.size(), "a loop's body returns all that it carries");
  Values operands{index, index + 1};
  for (size_t i = 0; i < next.size(); ++i) {
    expect(next[i].shape() == initial[i].shape(), "what a loop carries keeps its shape",
           {initial[i].shape(), next[i].shape()});
    operands.push_back(next[i]);
  }
  const Values last = Node::make_many(end, shapes, std::move(operands));
  return {last.begin() + 1, last.end()};
}

// Those that `roots` need and that were made after `birth`, in the order they were made.
std::map<uint64_t, const Node*> nodes_since(uint64_t birth, const Values& roots) {
  std::map<uint64_t, const Node*> found;
  for (std::vector<const Values*> lists{&roots}; !lists.empty();) {
    const Values& values = *lists.back();
    lists.pop_back();
    for (const Value& value : values) {
      const Node& node = value.node();
      if (node.birth > birth && value.is_pending() && found.emplace(node.birth, &node).second)
        lists.push_back(&node.operands);
    }
  }
  return found;
}

Values starts_of_block(int64_t rank, int64_t dim, const Value& index, int64_t size) {
  Values starts(rank, integer_constant(DType::kI64, 0));
  starts[dim] = size == 1 ? index : index * integer_constant(DType::kI64, size);
  return starts;
}

}  // namespace

Values loop(int64_t passes, const Values& initial, const LoopBody& body) {
  return make_loop({passes, false}, initial, body);
}

Values loop_while(int64_t most_passes, const Values& initial, const LoopBody& body) {
  expect(initial.at(0).shape() == Shape(DType::kBool, {}), "a loop's condition is one boolean");
  return make_loop({most_passes, true}, initial, body);
}

LoopBody body_as_recorded(Values inputs, Values outputs) {
  return [inputs = std::move(inputs), outputs = std::move(outputs)](const Value& index,
                                                                    const Values& carried) {
    std::unordered_map<const Result*, Value> copies{{&inputs.front().result(), index}};
    for (size_t i = 0; i < carried.size(); ++i) copies[&inputs[i + 1].result()] = carried[i];
    const auto copied = [&](Values values) {
      for (Value& value : values) {
        if (const auto copy = copies.find(&value.result()); copy != copies.end())
          value = copy->second;
      }
      return values;
    };
    for (const auto& [birth, node] : nodes_since(inputs.back().node().birth, outputs)) {
      expect(!node->has_effect(), "a loop's body has no effect");
      const Values operands = copied(node->operands);
      const Values results = node->op == Op::kCheck ? operands : rebuild(*node, operands);
      for (size_t i = 0; i < results.size(); ++i) copies[&node->results()[i]] = results[i];
    }
    return copied(outputs);
  };
}

Value block_of(const Value& x, int64_t dim, const Value& index, int64_t size) {
  Ints sizes = x.dims();
  sizes[dim] = size;
  return dynamic_slice(x, starts_of_block(x.rank(), dim, index, size), sizes);
}

Value with_block(const Value& x, int64_t dim, const Value& index, const Value& block) {
  return dynamic_update_slice(x, block, starts_of_block(x.rank(), dim, index, block.dim(dim)));
}

}  // namespace lockstep::graph
