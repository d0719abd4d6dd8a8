#include "graph/passes/scalars.h"

#include <unordered_map>

#include "graph/builder.h"

namespace lockstep::graph {

Shape packed_scalars_shape(size_t count) { return {DType::kU64, {static_cast<int64_t>(count)}}; }

// One cast serves all scalars of a dtype. On a GPU, a cast after a slice would be a launch.
Values unpack_by_slices(const Value& packed, std::span<const Shape> shapes) {
  std::unordered_map<DType, Value> casts;
  Values unpacked;
  for (const Shape shape : shapes) {
    Value& all = casts[shape.dtype()];
    if (!all) all = reinterpret(packed, shape.dtype());
    const int64_t start = std::ssize(unpacked) * (all.size() / packed.size());
    unpacked.push_back(reshape(narrow(all, 0, start, 1), {}));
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
  for (const Value& each : function.scalars)
    result.scalar_bits.push_back(each.node().as<op::Scalar>().bits);
  result.scalars.clear();
  result.parameters.push_back(packed);
  result.donated.push_back(false);
  return result;
}

}  // namespace lockstep::graph
