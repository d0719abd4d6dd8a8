#include "cpu/ops/aten_call.h"

#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include "encoding/words.h"
#include "tensor/values.h"

namespace lockstep::cpu {
namespace {

enum Tag : uint8_t { kNone, kTensor, kInt, kBool, kDouble, kInts, kBools, kText, kEmpty };

using encoding::Reader;

c10::IValue take_argument(Reader& reader, const kernels::Call& call, size_t& next_operand) {
  switch (reader.take()) {
    case kTensor: return borrow(call.operands[next_operand++], reader.take<Layout>());
    case kInt: return reader.take();
    case kBool: return reader.take() != 0;
    case kDouble: return reader.take<double>();
    case kInts: return reader.take<std::vector<int64_t>>();
    case kBools: return reader.take<std::vector<bool>>();
    case kText: return reader.take<std::string>();
    case kEmpty: {
      const auto type = reader.take<at::ScalarType>();
      return at::empty(reader.take<std::vector<int64_t>>(), type);
    }
    case kNone: return {};
    default: throw std::logic_error("an ATen call has an argument of an unknown kind");
  }
}

// An op may allocate its result, or lay out an `out` argument afresh.
void deliver(const at::Tensor& computed, const at::Tensor& result) {
  TORCH_CHECK(computed.sizes() == result.sizes(), "an ATen call returned sizes ", computed.sizes(),
              " where Lockstep expected ", result.sizes());
  if (computed.const_data_ptr() != result.const_data_ptr()) {
    result.copy_(computed);
  } else if (computed.squeeze().strides() != result.squeeze().strides()) {
    result.copy_(computed.clone());
  }
}

}  // namespace

at::Tensor borrow(const kernels::Array& array, Layout layout) {
  const at::Tensor tensor = at::from_blob(array.data, {array.dims.data(), array.dims.size()},
                                          lockstep::tensor::to_scalar_type(array.dtype));
  if (layout == Layout::kTransposed) return tensor.mT();
  return layout == Layout::kChannelsLast ? tensor.movedim(-1, 1) : tensor;
}

void aten_call(const kernels::Call& call) {
  // XLA's threads are new to ATen, and would otherwise use every core.
  at::internal::lazy_init_num_threads();
  const c10::InferenceMode no_autograd;

  Reader reader(call.parameters);
  const auto name = reader.take<std::string>();
  const auto overload = reader.take<std::string>();
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());

  torch::jit::Stack stack(reader.take());
  size_t next_operand = 0;
  for (c10::IValue& argument : stack) argument = take_argument(reader, call, next_operand);

  std::vector<at::Tensor> results;
  size_t next_result = 0;
  for (const Layout layout : reader.take<std::vector<Layout>>()) {
    results.push_back(layout == Layout::kAbsent ? at::Tensor()
                                                : borrow(call.results[next_result++], layout));
    if (op.schema().is_mutable()) stack.emplace_back(results.back().alias());
  }
  // Older versions of torch drop the arguments before they copy references to several results.
  const torch::jit::Stack kept_alive =
      stack;  // NOLINT(performance-unnecessary-copy-initialization)
  op.callBoxed(stack);
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].defined()) deliver(stack[i].toTensor(), results[i]);
  }
}

void aten_attempt(const kernels::Call& call) {
  try {
    aten_call(call);
    borrow(call.results.back()).fill_(true);
  } catch (const c10::Error&) {
    for (const kernels::Array& result : call.results) borrow(result).zero_();
  }
}

std::vector<int64_t> encode_aten_call(const c10::OperatorName& op,
                                      std::span<const c10::IValue> arguments,
                                      std::span<const Layout> operands,
                                      std::span<const Layout> results) {
  encoding::Writer writer;
  writer.put(op.name, op.overload_name, arguments.size());
  auto layout = operands.begin();
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor() && argument.toTensor().defined()) {
      const at::Tensor& x = argument.toTensor();
      *layout == Layout::kAbsent ? writer.put(kEmpty, x.scalar_type(), x.sizes().vec())
                                 : writer.put(kTensor, *layout);
      ++layout;
    } else if (argument.isString()) {
      writer.put(kText, argument.toStringRef());
    } else if (argument.isInt()) {
      writer.put(kInt, argument.toInt());
    } else if (argument.isBool()) {
      writer.put(kBool, argument.toBool());
    } else if (argument.isDouble()) {
      writer.put(kDouble, argument.toDouble());
    } else if (argument.isBoolList()) {
      writer.put(kBools, argument.toBoolList().vec());
    } else if (argument.isList()) {
      writer.put(kInts, argument.toDimVector());
    } else {
      TORCH_CHECK(argument.isNone() || argument.isTensor(), op.name,
                  ": a program cannot pass on an argument of type ", argument.tagKind());
      writer.put(kNone);
    }
  }
  writer.put(results);
  return std::move(writer.words);
}

}  // namespace lockstep::cpu
