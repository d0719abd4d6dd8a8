#include "graph/loop.h"

#include "graph/arithmetic.h"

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

Value block_of(const Value& x, int64_t dim, const Value& index, int64_t size) {
  Ints sizes = x.dims();
  sizes[dim] = size;
  return dynamic_slice(x, starts_of_block(x.rank(), dim, index, size), sizes);
}

Value with_block(const Value& x, int64_t dim, const Value& index, const Value& block) {
  return dynamic_update_slice(x, block, starts_of_block(x.rank(), dim, index, block.dim(dim)));
}

}  // namespace lockstep::graph
