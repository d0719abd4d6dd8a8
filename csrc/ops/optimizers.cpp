// The steps of torch.optim's `fused=True`. XLA fuses any form; these spare the host its op calls.

#include "ops/call_checks.h"
#include "ops/lowering.h"

namespace lockstep::ops {
namespace {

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

  // Eager works with a step's numbers in f64, and narrows them only to apply them.
  Value wide(const char* name) const {
    const c10::IValue& argument = (*this)[name];
    if (argument.isDouble()) return tensor::scalar(argument.toDouble(), DType::kF64);
    return reshape(convert(tensor::read(argument.toTensor()), DType::kF64), {});
  }
  Value count() const {
    return reshape(convert(tensor::read(tensor_in("state_steps")), DType::kF64), {});
  }
  Value narrowed(const Value& wide) const { return convert(wide, dtype_); }
  Value number(const char* name) const { return narrowed(wide(name)); }

  Value read(const char* list) const {
    const Tensor& state = tensor_in(list);
    TORCH_CHECK(state.sizes() == tensor_in("self").sizes(), "'", list,
                "' does not match its parameter");
    return convert(tensor::read(state), dtype_);
  }

  Value write(const char* list, Value value) const {
    const Tensor& state = tensor_in(list);
    tensor::write(state, convert(skips_ ? select(skips_, read(list), value) : value,
                                 tensor::dtype_of(state)));
    return value;
  }

 private:
  const c10::IValue& operator[](const char* name) const {
    return arguments_[schema_.argumentIndexWithName(name).value_or(0)];
  }
  const Tensor& tensor_in(const char* list) const {
    return (*this)[list].toListRef().at(index_).toTensor();
  }

  const c10::FunctionSchema& schema_;
  Arguments arguments_;
  Value skips_;
  size_t index_ = 0;
  DType dtype_ = DType::kF32;
};

Value with_decay(const Step& step, const Value& parameter, const Value& grad) {
  return step.is_zero("weight_decay") ? grad : grad + parameter * step.number("weight_decay");
}

Value adam_update(const Step& step, const Value& parameter, const Value& grad) {
  const Value beta1 = step.wide("beta1");
  const Value beta2 = step.wide("beta2");
  const Value old_mean = step.read("exp_avgs");
  const Value mean =
      step.write("exp_avgs", old_mean + (grad - old_mean) * step.narrowed(1 - beta1));
  Value power = step.write("exp_avg_sqs", step.read("exp_avg_sqs") * step.narrowed(beta2) +
                                              step.narrowed(1 - beta2) * grad * grad);
  if (step.flag("amsgrad"))
    power = step.write("max_exp_avg_sqs", max(step.read("max_exp_avg_sqs"), power));
  const Value count = step.count();
  // Without the barriers, XLA would compute these again for every element.
  const Value rate = barrier(step.narrowed(step.wide("lr") / (1 - pow(beta1, count))));
  const Value correction = barrier(step.narrowed(sqrt(1 - pow(beta2, count))));
  return parameter - rate * mean / (sqrt(power) / correction + step.number("eps"));
}

Value adam(const Step& step, const Value& parameter, const Value& grad) {
  return adam_update(step, parameter, with_decay(step, parameter, grad));
}

Value adamw(const Step& step, const Value& parameter, const Value& grad) {
  return adam_update(
      step, parameter * step.narrowed(1 - step.wide("lr") * step.wide("weight_decay")), grad);
}

Value sgd(const Step& step, const Value& parameter, const Value& given_grad) {
  Value grad = with_decay(step, parameter, given_grad);
  if (step.has("momentum_buffer_list")) {
    const Value momentum = step.number("momentum");
    const Value velocity = step.write("momentum_buffer_list",
                                      step.flag("is_first_step")
                                          ? grad
                                          : step.read("momentum_buffer_list") * momentum +
                                                grad * step.narrowed(1 - step.wide("dampening")));
    grad = step.flag("nesterov") ? grad + momentum * velocity : velocity;
  }
  return parameter - step.number("lr") * grad;
}

Value adagrad(const Step& step, const Value& parameter, const Value& given_grad) {
  const Value grad = with_decay(step, parameter, given_grad);
  const Value total = step.write("state_sums", step.read("state_sums") + grad * grad);
  const Value rate =
      step.narrowed(step.wide("lr") / (1 + (step.count() - 1) * step.wide("lr_decay")));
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
