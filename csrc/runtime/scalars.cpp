#include "runtime/scalars.h"

#include <cstring>
#include <unordered_map>

#include "graph/builder.h"
#include "pjrt/ffi.h"

namespace lockstep::runtime {
namespace {

using graph::Value;
using graph::Values;

constexpr const char* kUnpack = "lockstep.unpack_scalars";

void unpack_kernel(const pjrt::HostCall& call) {
  const std::byte* words = call.operand(0).data;
  for (size_t i = 0; i < call.result_count(); ++i) {
    const std::span<std::byte> scalar = call.result(i).bytes();
    std::memcpy(scalar.data(), words + (i * sizeof(uint64_t)), scalar.size());
  }
}

Values unpack(const Value& packed, const Values& scalars, bool use_host_kernel) {
  // Slicing a thousand scalars in the graph makes the CPU compiler 15 times slower.
  if (use_host_kernel) {
    std::vector<graph::Shape> shapes;
    for (const Value& scalar : scalars) shapes.push_back(scalar.shape());
    return graph::custom_call(kUnpack, {packed}, shapes);
  }
  Values unpacked;
  for (const Value& scalar : scalars) {
    const Value word = narrow(packed, 0, std::ssize(unpacked), 1);
    unpacked.push_back(reshape(narrow(reinterpret(word, scalar.dtype()), 0, 0, 1), {}));
  }
  return unpacked;
}

}  // namespace

graph::Shape packed_scalars_shape(size_t count) {
  return {graph::DType::kU64, {static_cast<int64_t>(count)}};
}

graph::Function bind_scalars(const graph::Function& function, bool use_host_kernel) {
  if (function.scalars.empty()) return function;
  const Value packed = graph::parameter(packed_scalars_shape(function.scalars.size()));
  const Values unpacked = unpack(packed, function.scalars, use_host_kernel);
  std::unordered_map<const graph::Node*, Value> bound;
  for (size_t i = 0; i < unpacked.size(); ++i) bound[&function.scalars[i].node()] = unpacked[i];

  graph::Function result = rewrite(function, [&](const graph::Node& node, Values operands) {
    return node.op == graph::Op::kScalar ? Values{bound.at(&node)}
                                         : rebuild(node, std::move(operands));
  });
  result.scalars.clear();
  result.parameters.push_back(packed);
  result.donated.push_back(false);
  return result;
}

void register_scalar_kernel(const pjrt::Plugin& plugin) {
  pjrt::register_kernel<unpack_kernel>(plugin, kUnpack);
}

}  // namespace lockstep::runtime
