#include "tensor/export.h"

#include <unordered_map>

#include "graph/builder.h"
#include "runtime/compiled.h"
#include "runtime/process.h"
#include "tensor/values.h"

namespace lockstep::tensor {
namespace {

using graph::DType;
using graph::Op;
using graph::Value;
using graph::Values;

Value constant_for(const graph::Node& scalar) {
  const Value word = graph::integer_constant(
      DType::kI64, std::bit_cast<int64_t>(scalar.as<graph::op::Scalar>().bits));
  return reshape(narrow(reinterpret(flatten(word), scalar.shape().dtype()), 0, 0, 1), {});
}

// Copies pending nodes into a function. The device's mutex must be held.
class Copier {
 public:
  void take_as_argument(const Value& value) {
    function_.parameters.push_back(graph::parameter(value.shape()));
    function_.donated.push_back(false);
    copies_.emplace(&value.result(), function_.parameters.back());
  }

  graph::Function copy(const Values& roots, Values& captured) && {
    const auto copy_of = [&](const Value& value) {
      if (!copies_.contains(&value.result())) take_as_argument(captured.emplace_back(value));
      return copies_.at(&value.result());
    };
    for (const graph::Node* node : graph::postorder(roots)) {
      if (node->op == Op::kData || copies_.contains(node->results().data())) continue;
      TORCH_CHECK(!node->has_effect(),
                  "StableHLO cannot be exported for a value that a pending collective makes");
      Values operands;
      for (const Value& operand : node->operands) operands.push_back(copy_of(operand));
      const Values results = node->op == Op::kScalar  ? Values{constant_for(*node)}
                             : node->op == Op::kCheck ? operands
                                                      : graph::rebuild(*node, operands);
      for (size_t i = 0; i < results.size(); ++i) copies_[&node->results()[i]] = results[i];
    }
    for (const Value& root : roots) function_.outputs.push_back(copy_of(root));
    return std::move(function_);
  }

 private:
  graph::Function function_;
  std::unordered_map<const graph::Result*, Value> copies_;
};

}  // namespace

Exported export_stablehlo(at::TensorList inputs, at::TensorList outputs) {
  Copier copier;
  Values given;
  for (const at::Tensor& input : inputs) copier.take_as_argument(given.emplace_back(read(input)));
  Values roots;
  for (const at::Tensor& output : outputs) roots.push_back(read(output));
  runtime::Device& device = runtime::device();
  if (outputs.empty()) roots = device.all_pending();
  Values captured;
  const graph::Function function =
      device.inspect([&] { return std::move(copier).copy(roots, captured); });

  Exported exported{.text = runtime::exported_stablehlo_of(function)};
  for (const Value& value : captured) exported.captured.push_back(holding(value));
  return exported;
}

void run_stablehlo(const std::string& text, at::TensorList inputs, at::TensorList outputs) {
  const runtime::Target& target = runtime::device().target();
  TORCH_CHECK_NOT_IMPLEMENTED(target.members.empty(), "exported StableHLO cannot run in SPMD mode");
  std::vector<runtime::Memory> arguments;
  std::vector<PJRT_Buffer*> handles;
  for (const at::Tensor& input : inputs) {
    const graph::Shape shape = shape_of(input);
    arguments.push_back(target.upload(shape, input.contiguous().const_data_ptr()));
    handles.push_back(arguments.back().buffer(target, shape).get());
  }
  const pjrt::Executable executable = target.platform.compile(text, {});
  const pjrt::Executable::Run run = executable.start(target.device, handles);
  run.wait();
  const std::vector<pjrt::Buffer>& results = run.outputs;
  TORCH_CHECK_VALUE(results.size() == outputs.size(), "the StableHLO has ", results.size(),
                    " results, but its signature lists ", outputs.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (outputs[i].numel() > 0)
      results[i].download({static_cast<std::byte*>(outputs[i].data_ptr()), outputs[i].nbytes()});
  }
}

}  // namespace lockstep::tensor
