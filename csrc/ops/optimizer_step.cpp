#include "ops/optimizer_step.h"

#include <cmath>

#include "runtime/process.h"

namespace lockstep::ops {

// The formulas serve both numbers and values.
using std::pow;
using std::sqrt;

void OptimizerStep::for_each_parameter(
    const std::function<Value(const Value&, const Value&)>& update) {
  if (is_given("found_inf"))
    skips_ = reshape(tensor::read((*this)["found_inf"].toTensor()), {}) == 1;
  for (index_ = 0; index_ < parameter_count(); ++index_) {
    const Tensor& parameter = tensor_in("self");
    TORCH_CHECK(parameter.is_floating_point(), "a fused optimizer takes real floating parameters");
    dtype_ = math_type(tensor::dtype_of(parameter));
    Value grad = read("grads");
    if (is_given("grad_scale")) {
      grad = grad / number("grad_scale");
      write("grads", grad);
    }
    write("self", update(read("self"), flag("maximize") ? -grad : grad));
  }
}

Value OptimizerStep::read(const char* list) const {
  const Tensor& state = tensor_in(list);
  TORCH_CHECK(state.sizes() == tensor_in("self").sizes(), "'", list,
              "' does not match its parameter");
  const Value value = tensor::read(state);
  const bool is_state = list != std::string_view("self") && list != std::string_view("grads");
  return convert(is_state ? runtime::device().upload_if_zeros(value) : value, dtype_);
}

Value OptimizerStep::write(const char* list, Value value) const {
  const Tensor& state = tensor_in(list);
  // So that autograd notices a saved weight that has changed since.
  if (!state.is_inference()) state.unsafeGetTensorImpl()->bump_version();
  tensor::write(
      state, convert(skips_ ? select(skips_, read(list), value) : value, tensor::dtype_of(state)));
  return value;
}

const c10::IValue& OptimizerStep::operator[](const char* name) const {
  // A step asks for the same few names for each parameter.
  auto known = std::ranges::find(positions_, name, &Position::first);
  if (known == positions_.end()) {
    const std::optional<int> position = schema_.argumentIndexWithName(name);
    TORCH_CHECK(position, schema_.name(), " has no argument '", name, "' in this version of torch");
    known = positions_.insert(known, {name, *position});
  }
  return arguments_[known->second];
}

AdamNumbers::AdamNumbers(const OptimizerStep& step)
    : mean_share(step.shared("1 - beta1", [](auto get) { return 1 - get("beta1"); })),
      square_share(step.shared("1 - beta2", [](auto get) { return 1 - get("beta2"); })),
      rate(step.derived([](auto get) { return get("lr") / (1 - pow(get("beta1"), get("step"))); })),
      correction(step.derived([](auto get) { return sqrt(1 - pow(get("beta2"), get("step"))); })) {}

Value AdamNumbers::kept_by_decay(const OptimizerStep& step) {
  return step.shared("kept", [](auto get) { return 1 - get("lr") * get("weight_decay"); });
}

Value SgdNumbers::share(const OptimizerStep& step) {
  return step.shared("1 - dampening", [](auto get) { return 1 - get("dampening"); });
}

Value SgdNumbers::is_first(const OptimizerStep& step) {
  return tensor::scalar(step.flag("is_first_step") ? 1 : 0, DType::kF32);
}

}  // namespace lockstep::ops
