#include "graph/passes/donation.h"

#include <unordered_map>

namespace lockstep::graph {
namespace {

// The operand that `value` is an update of, or null. In-place ops put their target first.
const Value* updated_operand(const Value& value) {
  const Node& node = value.node();
  if (node.op == Op::kCustomCall) {
    const int64_t index = &value.result() - node.results().data();
    return index < node.as<op::CustomCall>().in_place ? &node.operands[index] : nullptr;
  }
  const bool updates = node.op == Op::kElementwise || node.op == Op::kReshape ||
                       node.op == Op::kDynamicUpdateSlice || node.op == Op::kScatter ||
                       node.op == Op::kRetile;
  if (!updates) return nullptr;
  for (const Value& operand : node.operands) {
    if (operand.size() >= value.size() && operand.dtype() != DType::kBool) return &operand;
  }
  return nullptr;
}

}  // namespace

Ints pair_donations(const Function& function) {
  std::unordered_map<const Result*, size_t> unpaired;
  for (size_t i = 0; i < function.parameters.size(); ++i) {
    const Value& parameter = function.parameters[i];
    if (function.donated[i] && parameter.size() > 0) unpaired[&parameter.result()] = i;
  }
  Ints pairs(function.parameters.size(), -1);
  // Of two outputs that descend from one parameter, the later is the more likely to replace it.
  for (int64_t i = std::ssize(function.outputs) - 1; i >= 0; --i) {
    const Value& output = function.outputs[i];
    const Value* origin = &output;
    while (const Value* earlier = updated_operand(*origin)) origin = earlier;
    const auto found = unpaired.find(&origin->result());
    if (found != unpaired.end() && origin->shape() == output.shape()) {
      pairs[found->second] = i;
      unpaired.erase(found);
    }
  }
  return pairs;
}

}  // namespace lockstep::graph
