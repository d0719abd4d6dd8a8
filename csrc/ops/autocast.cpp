// `torch.autocast('xla')`, with the policy that PyTorch has for GPUs.

#include "ops/autocast.h"

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "ops/call_checks.h"

namespace lockstep::ops {
namespace {

using at::autocast::is_eligible;
using Arguments = std::span<c10::IValue>;

void cast(Arguments arguments, at::ScalarType type) {
  for (c10::IValue& argument : arguments) {
    if (argument.isTensor()) {
      argument = at::autocast::cached_cast(type, argument.toTensor(), at::kXLA);
    } else if (argument.isTensorList()) {
      argument =
          at::autocast::cached_cast(type, at::TensorList(argument.toTensorVector()), at::kXLA);
    }
  }
}

void to_lower_precision(const c10::FunctionSchema& /*schema*/, Arguments arguments) {
  cast(arguments, at::autocast::get_autocast_dtype(at::kXLA));
}

void to_float(const c10::FunctionSchema& /*schema*/, Arguments arguments) {
  cast(arguments, at::kFloat);
}

void to_float_unless_told(const c10::FunctionSchema& schema, Arguments arguments) {
  const std::optional<int> index = schema.argumentIndexWithName("dtype");
  if (index && arguments[*index].isNone() && is_eligible(arguments[0].toTensor(), at::kXLA))
    arguments[*index] = at::kFloat;
}

void to_widest(const c10::FunctionSchema& /*schema*/, Arguments arguments) {
  at::ScalarType widest = at::autocast::get_autocast_dtype(at::kXLA);
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    if (is_eligible(tensor, at::kXLA)) widest = c10::promoteTypes(widest, tensor.scalar_type());
  });
  cast(arguments, widest);
}

template <auto policy>
void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastXLA);
  policy(op.schema(), Arguments(*stack).last(op.schema().arguments().size()));
  op.callBoxed(stack);
}

// PyTorch's lists write an overload as "name, overload".
template <auto policy>
void apply(torch::Library& library, std::initializer_list<const char*> ops) {
  for (std::string name : ops) {
    if (const size_t comma = name.find(", "); comma != std::string::npos)
      name.replace(comma, 2, ".");
    library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run<policy>>());
  }
}

// As torchvision does for its ops on CUDA.
void run_in_float(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::optional<at::ScalarType> given;
  for_each_tensor(Arguments(*stack).last(op.schema().arguments().size()), [&](const at::Tensor& x) {
    if (!given && is_eligible(x, at::kXLA)) given = x.scalar_type();
  });
  run<to_float>(op, stack);
  for (c10::IValue& result : Arguments(*stack).last(op.schema().returns().size())) {
    if (given && result.isTensor() && is_eligible(result.toTensor(), at::kXLA))
      result = result.toTensor().to(*given);
  }
}

std::atomic<bool> has_new_ops{true};

class NewOps final : public c10::OpRegistrationListener {
 public:
  void onOperatorRegistered(const c10::OperatorHandle& /*op*/) override { has_new_ops = true; }
  void onOperatorDeregistered(const c10::OperatorHandle& /*op*/) override {}
};

}  // namespace

void adopt_autocast_ops() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  // Neither is ever freed, since the dispatcher outlives this library.
  [[maybe_unused]] static const auto& listening =
      *new auto(dispatcher.addRegistrationListener(std::make_unique<NewOps>()));
  static auto& libraries = *new std::list<torch::Library>;
  if (!has_new_ops.exchange(false)) return;
  using enum c10::DispatchKey;
  for (const c10::OperatorName& name : dispatcher.getRegistrationsForDispatchKey(AutocastCUDA)) {
    const auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() == "aten" || op->hasKernelForDispatchKey(AutocastXLA)) continue;
    libraries
        .emplace_back(torch::Library::IMPL, std::string(name.getNamespace().value_or("")),
                      AutocastXLA, __FILE__, __LINE__)
        .impl(c10::toString(name).c_str(),
              torch::CppFunction::makeFromBoxedFunction<&run_in_float>());
  }
}

TORCH_LIBRARY_IMPL(_, AutocastXLA, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastXLA, m) {
#define LOCKSTEP_NAME(...) #__VA_ARGS__,
  apply<to_lower_precision>(m, {AT_FORALL_LOWER_PRECISION_FP(LOCKSTEP_NAME)});
  apply<to_float>(m, {AT_FORALL_FP32(LOCKSTEP_NAME)});
  apply<to_float>(m, {"binary_cross_entropy", "norm.Scalar", "norm.ScalarOpt_dim"});
  apply<to_float_unless_told>(m, {AT_FORALL_FP32_SET_OPT_DTYPE(LOCKSTEP_NAME)});
  apply<to_widest>(m, {AT_FORALL_PROMOTE(LOCKSTEP_NAME)});
#undef LOCKSTEP_NAME
}

}  // namespace lockstep::ops
