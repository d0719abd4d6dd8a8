#include "ops/fallback.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include "ops/call_checks.h"
#include "ops/masks.h"
#include "runtime/diagnosis/events.h"
#include "runtime/diagnosis/metrics.h"
#include "runtime/process.h"
#include "runtime/settings.h"
#include "tensor/copies.h"
#include "tensor/generator.h"
#include "tensor/values.h"

namespace lockstep::ops {
namespace {

using at::Tensor;
using c10::IValue;

using runtime::switches::Fallback;

// torch's bindings would report std::invalid_argument as a RuntimeError.
Fallback fallback_policy() {
  try {
    return runtime::switches::fallback();
  } catch (const std::invalid_argument& error) {
    C10_THROW_ERROR(ValueError, error.what());
  }
}

void report(const std::string& op, const char* reason) {
  const Fallback policy = fallback_policy();
  const std::string lack = op + " has no XLA lowering for these arguments" +
                           (reason != nullptr ? " (" + std::string(reason) + ")" : "");
  TORCH_CHECK_NOT_IMPLEMENTED(policy != Fallback::kError, lack,
                              ", and LOCKSTEP_FALLBACK=error forbids running it on the CPU");
  runtime::metrics::count(op);
  runtime::events::tell(
      {runtime::events::Kind::kFallback, op, policy == Fallback::kWarn ? lack : ""});
}

template <class Convert>
IValue map_tensors(const IValue& value, const Convert& convert) {
  const auto map_one = [&](const IValue& item) {
    return item.isTensor() && item.toTensor().defined() ? IValue(convert(item.toTensor())) : item;
  };
  if (!value.isList()) return map_one(value);
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_one(item));
  return list;
}

// The CPU copy of each xla tensor in a call. A tensor that is passed twice is copied once, since
// kernels test whether an output is an input.
class Twins {
 public:
  explicit Twins(std::span<const IValue> arguments) {
    for_each_tensor(arguments, [&](const Tensor& tensor) {
      if (tensor.is_xla() &&
          index_.emplace(tensor.unsafeGetTensorImpl(), originals_.size()).second) {
        originals_.push_back(tensor);
      }
    });
    copies_ = tensor::to_cpu(originals_);
  }

  const Tensor& on_cpu(const Tensor& tensor) const {
    return tensor.is_xla() ? copies_[index_.at(tensor.unsafeGetTensorImpl())] : tensor;
  }

  Tensor on_device(const Tensor& result) const {
    for (size_t i = 0; i < copies_.size(); ++i) {
      if (result.is_same(copies_[i])) return originals_[i];
    }
    return result.to(tensor::current_device());
  }

 private:
  std::unordered_map<const c10::TensorImpl*, size_t> index_;
  std::vector<Tensor> originals_;
  std::vector<Tensor> copies_;
};

bool takes_generator(const c10::Argument& parameter) {
  const auto optional = parameter.type()->cast<c10::OptionalType>();
  return optional && optional->getElementType()->kind() == c10::TypeKind::GeneratorType;
}

// Batch norm updates its running statistics, although its schema does not say so.
bool is_changed(const c10::Argument& parameter) {
  return is_written(parameter) || parameter.name().starts_with("running_");
}

torch::jit::Stack call_on_cpu(const c10::OperatorHandle& op, std::span<const IValue> arguments,
                              const char* reason) {
  const std::vector<c10::Argument>& parameters = op.schema().arguments();
  const runtime::DeviceScope scope(check_devices(op.schema(), arguments));
  const runtime::events::ReadingFor cause("a CPU fallback");
  const Twins twins(arguments);
  torch::jit::Stack stack;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isDevice()) {
      stack.emplace_back(c10::Device(at::kCPU));
    } else if (takes_generator(parameters[i])) {
      stack.emplace_back(tensor::cpu_generator_from(arguments[i].toOptional<at::Generator>()));
    } else {
      stack.push_back(map_tensors(arguments[i], [&](const Tensor& x) { return twins.on_cpu(x); }));
    }
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  // Only now, so that a call which eager rejects too gets eager's error and is not counted.
  report(op.schema().name(), reason);

  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!is_changed(parameters[i])) continue;
    for_each_tensor(arguments.subspan(i, 1), [&](const Tensor& target) {
      const Tensor& result = twins.on_cpu(target);
      if (target.sizes() != result.sizes()) {
        target.resize_(result.sizes());
        if (result.is_non_overlapping_and_dense())
          target.as_strided_(result.sizes(), result.strides());
      }
      target.copy_(result);
    });
  }
  for (IValue& result : stack) {
    result = map_tensors(result, [&](const Tensor& x) { return twins.on_device(x); });
  }
  return stack;
}

// Where a new shape costs no compile, only masks go to the host, and not what they choose from.
// Elsewhere that would put all the pending work in a program of its own for each count.
bool index_on_device(const c10::OperatorHandle& op, torch::jit::Stack* stack, const char* reason) {
  const std::string& name = op.schema().name();
  if ((name != "aten::index" && name != "aten::_index_put_impl_") ||
      !runtime::platform().evaluates() || fallback_policy() == Fallback::kError)
    return false;
  const std::span<IValue> arguments = std::span(*stack).last(op.schema().arguments().size());
  const runtime::events::ReadingFor cause("a CPU fallback");
  auto places = with_masks_as_places(arguments[0].toTensor(),
                                     arguments[1].to<c10::List<std::optional<Tensor>>>());
  if (!places) return false;
  arguments[1] = *std::move(places);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::XLA), stack);
  report(name, reason);
  return true;
}

// Core withholds these kernels from XLA because they use views and in-place ops. Ours are real, so
// they serve, except for those of structured ops, which only call the `out=` form.
bool is_composed_of_other_ops(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

void run_unlowered(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (is_composed_of_other_ops(op)) {
    op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional, *stack);
  } else {
    run_on_cpu(op, stack);
  }
}

}  // namespace

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack, const char* reason) {
  if (index_on_device(op, stack, reason)) return;
  const c10::FunctionSchema& schema = op.schema();
  for (const c10::Argument& result : schema.returns()) {
    TORCH_CHECK_NOT_IMPLEMENTED(result.alias_info() == nullptr || is_written(result), schema.name(),
                                " is not supported on xla tensors: it returns a view, which a CPU "
                                "copy cannot provide");
  }
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU),
                              schema.name(), " has no XLA lowering for these arguments, and no ",
                              "kernel for the CPU either. Write it in terms of other ops, or ",
                              "register that for 'xla' with torch.library.register_kernel.");
  const torch::jit::Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  try {
    for (IValue& result : call_on_cpu(op, arguments, reason)) stack->push_back(std::move(result));
  } catch (c10::Error& error) {
    add_call_to_error(error, schema, arguments);
    throw;
  }
}

TORCH_LIBRARY_IMPL(_, XLA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_unlowered>());
}

}  // namespace lockstep::ops
