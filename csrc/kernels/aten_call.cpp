#include "kernels/aten_call.h"

#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include <bit>

#include "encoding/words.h"
#include "pjrt/ffi.h"

namespace lockstep::kernels {
namespace {

enum Tag : uint8_t { kNone, kTensor, kInt, kBool, kDouble, kInts, kBools };

using encoding::Reader;

at::ScalarType scalar_type(PJRT_Buffer_Type type) {
  switch (type) {
    case PJRT_Buffer_Type_S32: return at::kInt;
    case PJRT_Buffer_Type_S64: return at::kLong;
    case PJRT_Buffer_Type_F16: return at::kHalf;
    case PJRT_Buffer_Type_BF16: return at::kBFloat16;
    case PJRT_Buffer_Type_F32: return at::kFloat;
    case PJRT_Buffer_Type_F64: return at::kDouble;
    default: TORCH_CHECK(false, "an ATen call takes floats and indices, not PJRT type ", type);
  }
}

at::Tensor borrow(const pjrt::HostArray& array, Layout layout) {
  const at::Tensor tensor =
      at::from_blob(array.data, {array.dims.data(), array.dims.size()}, scalar_type(array.type));
  if (layout == Layout::kTransposed) return tensor.t();
  return layout == Layout::kChannelsLast ? tensor.movedim(-1, 1) : tensor;
}

c10::IValue take_argument(Reader& reader, const pjrt::HostCall& call, size_t& next_operand) {
  switch (reader.take()) {
    case kTensor: return borrow(call.operand(next_operand++), reader.take<Layout>());
    case kInt: return reader.take();
    case kBool: return reader.take() != 0;
    case kDouble: return std::bit_cast<double>(reader.take());
    case kInts: return reader.take_list();
    case kBools: return reader.take_list<c10::List<bool>>();
    default: return {};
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

void aten_call(const pjrt::HostCall& call) {
  // XLA's threads are new to ATen, and would otherwise use every core.
  at::internal::lazy_init_num_threads();
  const c10::InferenceMode no_autograd;

  Reader reader(call.parameters());
  const auto name = reader.take_list<std::string>();
  const auto overload = reader.take_list<std::string>();
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());

  torch::jit::Stack stack(reader.take());
  size_t next_operand = 0;
  for (c10::IValue& argument : stack) argument = take_argument(reader, call, next_operand);

  std::vector<at::Tensor> results;
  size_t next_result = 0;
  for (const Layout layout : reader.take_list<std::vector<Layout>>()) {
    results.push_back(layout == Layout::kAbsent ? at::Tensor()
                                                : borrow(call.result(next_result++), layout));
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

}  // namespace

std::vector<int64_t> encode_aten_call(const c10::OperatorName& op,
                                      std::span<const c10::IValue> arguments,
                                      std::span<const Layout> operands,
                                      std::span<const Layout> results) {
  encoding::Writer writer;
  writer.put_list(op.name);
  writer.put_list(op.overload_name);
  writer.put(std::ssize(arguments));
  auto layout = operands.begin();
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor() && argument.toTensor().defined()) {
      writer.put(kTensor, *layout++);
    } else if (argument.isInt()) {
      writer.put(kInt, argument.toInt());
    } else if (argument.isBool()) {
      writer.put(kBool, argument.toBool());
    } else if (argument.isDouble()) {
      writer.put(kDouble, std::bit_cast<int64_t>(argument.toDouble()));
    } else if (argument.isBoolList()) {
      writer.put(kBools);
      writer.put_list(argument.toBoolList().vec());
    } else if (argument.isList()) {
      writer.put(kInts);
      writer.put_list(argument.toDimVector());
    } else {
      writer.put(kNone);
    }
  }
  writer.put_list(results);
  return std::move(writer.words);
}

void register_aten_call(const pjrt::Plugin& plugin) {
  pjrt::register_kernel<aten_call>(plugin, kAtenCall);
}

}  // namespace lockstep::kernels
