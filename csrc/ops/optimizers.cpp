// The steps of torch.optim's `fused=True`, which spare the host its op calls.

#include "ops/call_checks.h"
#include "ops/hooks.h"
#include "ops/optimizer_step.h"

namespace lockstep::ops {
namespace {

using Step = OptimizerStep;

Value with_decay(const Step& step, const Value& parameter, const Value& grad) {
  return step.is_zero("weight_decay") ? grad : grad + parameter * step.number("weight_decay");
}

Value adam_update(const Step& step, const Value& parameter, const Value& grad) {
  const auto [mean_share, square_share, rate, correction] = AdamNumbers(step);
  const Value old_avg = step.read("exp_avgs");
  const Value exp_avg = step.write("exp_avgs", old_avg + (grad - old_avg) * mean_share);
  Value exp_avg_sq = step.write(
      "exp_avg_sqs", step.read("exp_avg_sqs") * step.number("beta2") + square_share * grad * grad);
  if (step.flag("amsgrad"))
    exp_avg_sq = step.write("max_exp_avg_sqs", max(step.read("max_exp_avg_sqs"), exp_avg_sq));
  return parameter - rate * exp_avg / (sqrt(exp_avg_sq) / correction + step.number("eps"));
}

template <bool kDecoupled>
void adam(Step& step) {
  if (hooks::adam(step, kDecoupled)) return;
  step.for_each_parameter([&](const Value& parameter, const Value& grad) {
    return kDecoupled ? adam_update(step, parameter * AdamNumbers::kept_by_decay(step), grad)
                      : adam_update(step, parameter, with_decay(step, parameter, grad));
  });
}

void sgd(Step& step) {
  if (hooks::sgd(step)) return;
  constexpr const char* kVelocities = SgdNumbers::kVelocities;
  const bool has_momentum = step.has(kVelocities);
  const Value is_first = SgdNumbers::is_first(step);
  step.for_each_parameter([&](const Value& parameter, const Value& given_grad) {
    Value grad = with_decay(step, parameter, given_grad);
    if (has_momentum) {
      const Value momentum = step.number("momentum");
      const Value velocity = step.write(
          kVelocities, select(is_first == 1, grad,
                              step.read(kVelocities) * momentum + grad * SgdNumbers::share(step)));
      grad = step.flag("nesterov") ? grad + momentum * velocity : velocity;
    }
    return parameter - step.number("lr") * grad;
  });
}

void adagrad(Step& step) {
  step.for_each_parameter([&](const Value& parameter, const Value& given_grad) {
    const Value grad = with_decay(step, parameter, given_grad);
    const Value total = step.write("state_sums", step.read("state_sums") + grad * grad);
    const Value rate = step.derived(
        [](auto get) { return get("lr") / (1 + (get("step") - 1) * get("lr_decay")); });
    return parameter - rate * grad / (sqrt(total) + step.number("eps"));
  });
}

template <auto update>
void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const torch::jit::Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  Step step(op.schema(), arguments);
  try {
    const runtime::DeviceScope scope(step.has("self") ? step.tensor_in("self").get_device() : -1);
    update(step);
  } catch (c10::Error& error) {
    add_call_to_error(error, op.schema(), arguments);
    throw;
  }
}

template <auto update>
void fuse(torch::Library& library, const std::string& name) {
  for (const char* overload : {"", ".tensor_lr"})
    library.impl((name + overload).c_str(),
                 torch::CppFunction::makeFromBoxedFunction<&run<update>>());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  fuse<adam<false>>(m, "_fused_adam_");
  fuse<adam<true>>(m, "_fused_adamw_");
  fuse<sgd>(m, "_fused_sgd_");
  fuse<adagrad>(m, "_fused_adagrad_");
}

}  // namespace lockstep::ops
