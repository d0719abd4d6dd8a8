// The steps of torch.optim's `fused=True`. XLA fuses any form; these spare the host its op calls.

#include <cmath>
#include <map>

#include "ops/call_checks.h"
#include "ops/lowering.h"

namespace lockstep::ops {
namespace {

using std::pow;
using std::sqrt;

// One call's arguments by name, as they apply to one parameter at a time.
class Step {
 public:
  Step(const c10::FunctionSchema& schema, Arguments arguments)
      : schema_(schema), arguments_(arguments) {}

  template <class Update>
  void for_each_parameter(const Update& update) {
    const size_t count = (*this)["self"].toListRef().size();
    const Tensor& found_inf = detail::tensor_or_undefined((*this)["found_inf"]);
    if (found_inf.defined()) skips_ = reshape(tensor::read(found_inf), {}) == 1;
    for (index_ = 0; index_ < count; ++index_) {
      const Tensor& parameter = tensor_in("self");
      TORCH_CHECK(parameter.is_floating_point(),
                  "a fused optimizer takes real floating parameters");
      dtype_ = math_type(tensor::dtype_of(parameter));
      Value grad = read("grads");
      if (detail::tensor_or_undefined((*this)["grad_scale"]).defined()) {
        grad = grad / number("grad_scale");
        write("grads", grad);
      }
      write("self", update(read("self"), flag("maximize") ? -grad : grad));
    }
  }

  bool flag(const char* name) const { return (*this)[name].toBool(); }
  bool is_zero(const char* name) const { return (*this)[name].toDouble() == 0; }
  bool has(const char* list) const { return !(*this)[list].toListRef().empty(); }

  // `formula(get)` combines the numbers that `get(name)` returns, where "step" is the parameter's
  // count of steps. Eager does that in f64. So do we, on the host if that has them all.
  template <class Formula>
  Value derived(const Formula& formula) const {
    bool is_on_host = true;
    const double result = formula([&](const char* name) {
      const c10::IValue given = number_called(name);
      if (given.isDouble()) return given.toDouble();
      is_on_host = is_on_host && given.toTensor().is_cpu();
      return is_on_host ? given.toTensor().item<double>() : 1.0;
    });
    if (is_on_host) return tensor::scalar(result, dtype_);
    const Value wide = formula([&](const char* name) {
      const c10::IValue given = number_called(name);
      if (given.isDouble()) return tensor::scalar(given.toDouble(), DType::kF64);
      return reshape(convert(tensor::read(given.toTensor()), DType::kF64), {});
    });
    // Without the barrier, XLA would compute it again for every element.
    return barrier(convert(wide, dtype_));
  }

  // For a formula without "step", whose one value serves all parameters.
  template <class Formula>
  Value shared(std::string_view label, const Formula& formula) const {
    Value& known = shared_[{label, dtype_}];
    if (!known) known = derived(formula);
    return known;
  }

  Value number(const char* name) const {
    return shared(name, [&](auto get) { return get(name); });
  }

  Value read(const char* list) const {
    const Tensor& state = tensor_in(list);
    TORCH_CHECK(state.sizes() == tensor_in("self").sizes(), "'", list,
                "' does not match its parameter");
    return convert(tensor::read(state), dtype_);
  }

  Value write(const char* list, Value value) const {
    const Tensor& state = tensor_in(list);
    // So that autograd notices a saved weight that has changed since.
    if (!state.is_inference()) state.unsafeGetTensorImpl()->bump_version();
    tensor::write(state, convert(skips_ ? select(skips_, read(list), value) : value,
                                 tensor::dtype_of(state)));
    return value;
  }

 private:
  c10::IValue number_called(const char* name) const {
    return name == std::string_view("step") ? tensor_in("state_steps") : (*this)[name];
  }
  const c10::IValue& operator[](const char* name) const {
    return arguments_[schema_.argumentIndexWithName(name).value_or(0)];
  }
  const Tensor& tensor_in(const char* list) const {
    return (*this)[list].toListRef().at(index_).toTensor();
  }

  const c10::FunctionSchema& schema_;
  Arguments arguments_;
  mutable std::map<std::pair<std::string_view, DType>, Value> shared_;
  Value skips_;
  size_t index_ = 0;
  DType dtype_ = DType::kF32;
};

Value with_decay(const Step& step, const Value& parameter, const Value& grad) {
  return step.is_zero("weight_decay") ? grad : grad + parameter * step.number("weight_decay");
}

Value adam_update(const Step& step, const Value& parameter, const Value& grad) {
  const Value mean_share = step.shared("1 - beta1", [](auto get) { return 1 - get("beta1"); });
  const Value power_share = step.shared("1 - beta2", [](auto get) { return 1 - get("beta2"); });
  const Value old_mean = step.read("exp_avgs");
  const Value mean = step.write("exp_avgs", old_mean + (grad - old_mean) * mean_share);
  Value power = step.write(
      "exp_avg_sqs", step.read("exp_avg_sqs") * step.number("beta2") + power_share * grad * grad);
  if (step.flag("amsgrad"))
    power = step.write("max_exp_avg_sqs", max(step.read("max_exp_avg_sqs"), power));
  const Value rate =
      step.derived([](auto get) { return get("lr") / (1 - pow(get("beta1"), get("step"))); });
  const Value correction =
      step.derived([](auto get) { return sqrt(1 - pow(get("beta2"), get("step"))); });
  return parameter - rate * mean / (sqrt(power) / correction + step.number("eps"));
}

Value adam(const Step& step, const Value& parameter, const Value& grad) {
  return adam_update(step, parameter, with_decay(step, parameter, grad));
}

Value adamw(const Step& step, const Value& parameter, const Value& grad) {
  const Value kept =
      step.shared("kept", [](auto get) { return 1 - get("lr") * get("weight_decay"); });
  return adam_update(step, parameter * kept, grad);
}

Value sgd(const Step& step, const Value& parameter, const Value& given_grad) {
  Value grad = with_decay(step, parameter, given_grad);
  if (step.has("momentum_buffer_list")) {
    const Value share = step.shared("1 - dampening", [](auto get) { return 1 - get("dampening"); });
    const Value momentum = step.number("momentum");
    const Value velocity = step.write(
        "momentum_buffer_list", step.flag("is_first_step")
                                    ? grad
                                    : step.read("momentum_buffer_list") * momentum + grad * share);
    grad = step.flag("nesterov") ? grad + momentum * velocity : velocity;
  }
  return parameter - step.number("lr") * grad;
}

Value adagrad(const Step& step, const Value& parameter, const Value& given_grad) {
  const Value grad = with_decay(step, parameter, given_grad);
  const Value total = step.write("state_sums", step.read("state_sums") + grad * grad);
  const Value rate =
      step.derived([](auto get) { return get("lr") / (1 + (get("step") - 1) * get("lr_decay")); });
  return parameter - rate * grad / (sqrt(total) + step.number("eps"));
}

template <auto update>
void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const torch::jit::Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  Step step(op.schema(), arguments);
  try {
    step.for_each_parameter(
        [&](const Value& parameter, const Value& grad) { return update(step, parameter, grad); });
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
  fuse<adam>(m, "_fused_adam_");
  fuse<adamw>(m, "_fused_adamw_");
  fuse<sgd>(m, "_fused_sgd_");
  fuse<adagrad>(m, "_fused_adagrad_");
}

}  // namespace lockstep::ops
