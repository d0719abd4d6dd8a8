#include "graph/passes/scalars.h"

#include <unordered_map>

#include "graph/builder.h"

namespace lockstep::graph {

Shape packed_scalars_shape(size_t count) { return {DType::kU64, {static_cast<int64_t>(count)}}; }

Values unpack_by_slices(const Value& packed, std::span<const Shape> shapes) {
  Values unpacked;
  for (const Shape shape : shapes) {
    const Value word = narrow(packed, 0, std::ssize(unpacked), 1);
    unpacked.push_back(reshape(narrow(reinterpret(word, shape.dtype()), 0, 0, 1), {}));
  }
  return unpacked;
}

Function bind_scalars(const Function& function, Unpack unpack) {
  if (function.scalars.empty()) return function;
  const Value packed = parameter(packed_scalars_shape(function.scalars.size()));
  std::vector<Shape> shapes;
  for (const Value& each : function.scalars) shapes.push_back(each.shape());
  const Values unpacked = unpack(packed, shapes);
  std::unordered_map<const Node*, Value> bound;
  for (size_t i = 0; i < unpacked.size(); ++i) bound[&function.scalars[i].node()] = unpacked[i];

  Function result = rewrite(function, [&](const Node& node, Values operands) {
    return node.op == Op::kScalar ? Values{bound.at(&node)} : rebuild(node, std::move(operands));
  });
  result.scalars.clear();
  result.parameters.push_back(packed);
  result.donated.push_back(false);
  return result;
}

}  // namespace lockstep::graph
