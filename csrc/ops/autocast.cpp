// `torch.autocast('xla')`, with the policy that PyTorch has for GPUs.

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

}  // namespace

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
