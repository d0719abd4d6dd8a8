// The steps of torch.optim's `fused=True`. They spare the host its op calls, and on the CPU one
// kernel call updates all parameters.

#include <cmath>
#include <map>
#include <unordered_set>

#include "ops/call_checks.h"
#include "ops/host_calls.h"
#include "runtime/process.h"
#include "tensor/allocation.h"

namespace lockstep::ops {
namespace {

using std::pow;
using std::sqrt;

// `item` goes through the dispatcher twice.
double number_in(const Tensor& on_cpu) {
  const bool is_usual = on_cpu.scalar_type() == at::kFloat && on_cpu.dim() == 0;
  return is_usual ? *on_cpu.const_data_ptr<float>() : on_cpu.item<double>();
}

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

  // Returns false if the kernel does not apply. `numbers()` gives those that it takes after the
  // gradients' sign.
  template <class Numbers>
  bool by_kernel(const char* kernel, std::vector<const char*> lists, const Numbers& numbers,
                 const Ints& parameters = {}) {
    lists.insert(lists.begin(), "self");
    const auto batches = kernel_batches(lists);
    for (const auto& [steps, batch] : batches) {
      Values operands;
      std::vector<graph::Shape> shapes;
      const auto take = [&](const char* list) {
        for (const size_t index : batch) {
          index_ = index;
          operands.push_back(is_row_major() ? read(list) : transpose(read(list), memory_order()));
        }
      };
      std::ranges::for_each(lists, take);
      for (const Value& updated : operands) shapes.push_back(updated.shape());
      take("grads");
      operands.push_back(constant(dtype_, flag("maximize") ? -1 : 1));
      std::ranges::move(numbers(), std::back_inserter(operands));
      const Values results =
          custom_call(kernel, std::move(operands), shapes, parameters, std::ssize(shapes));
      auto result = results.begin();
      for (const char* list : lists) {
        for (const size_t index : batch) {
          index_ = index;
          const Value& updated = *result++;
          write(list, is_row_major()
                          ? updated
                          : transpose(updated, graph::inverse_permutation(memory_order())));
        }
      }
    }
    return !batches.empty();
  }

  bool flag(const char* name) const { return (*this)[name].toBool(); }
  int device_index() const { return has("self") ? tensor_in("self").get_device() : -1; }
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
    const Value value = tensor::read(state);
    const bool is_state = list != std::string_view("self") && list != std::string_view("grads");
    return convert(is_state ? runtime::device().upload_if_zeros(value) : value, dtype_);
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
  // The parameters that share a count of steps. One that counts on the device is on its own.
  std::map<double, std::vector<size_t>> kernel_batches(std::vector<const char*> lists) {
    const auto is_given = [&](const char* name) {
      return detail::tensor_or_undefined((*this)[name]).defined();
    };
    if (!has_kernels() || is_given("found_inf") || is_given("grad_scale")) return {};
    lists.push_back("grads");
    const bool counts_steps = schema_.argumentIndexWithName("state_steps").has_value();
    std::map<double, std::vector<size_t>> batches;
    std::unordered_set<const void*> seen;
    for (index_ = 0; index_ < (*this)["self"].toListRef().size(); ++index_) {
      for (const char* list : lists) {
        if (tensor_in(list).scalar_type() != at::kFloat || tensor_in(list).numel() == 0) return {};
      }
      if (!seen.insert(tensor_in("self").unsafeGetTensorImpl()).second) return {};
      double steps = 0;
      if (counts_steps) {
        const Tensor& count = tensor_in("state_steps");
        steps = count.is_cpu() ? number_in(count) : -1 - static_cast<double>(index_);
      }
      batches[steps].push_back(index_);
    }
    return batches;
  }

  bool is_row_major() const { return tensor_in("self").is_contiguous(); }
  // That of the parameter's dims, in which it can be updated where it lies.
  Ints memory_order() const { return tensor::view_of(tensor_in("self")).memory_order(); }

  c10::IValue number_called(const char* name) const {
    return name == std::string_view("step") ? tensor_in("state_steps") : (*this)[name];
  }
  const c10::IValue& operator[](const char* name) const {
    // Names are literals, and a step asks for the same few for each parameter.
    auto known = std::ranges::find(positions_, name, &Position::first);
    if (known == positions_.end())
      known = positions_.insert(known, {name, schema_.argumentIndexWithName(name).value_or(0)});
    return arguments_[known->second];
  }
  const Tensor& tensor_in(const char* list) const {
    return (*this)[list].toListRef().at(index_).toTensor();
  }

  using Position = std::pair<const char*, size_t>;

  const c10::FunctionSchema& schema_;
  Arguments arguments_;
  mutable std::map<std::pair<std::string_view, DType>, Value> shared_;
  mutable std::vector<Position> positions_;
  Value skips_;
  size_t index_ = 0;
  DType dtype_ = DType::kF32;
};

Value with_decay(const Step& step, const Value& parameter, const Value& grad) {
  return step.is_zero("weight_decay") ? grad : grad + parameter * step.number("weight_decay");
}

struct AdamNumbers {
  explicit AdamNumbers(const Step& step)
      : mean_share(step.shared("1 - beta1", [](auto get) { return 1 - get("beta1"); })),
        power_share(step.shared("1 - beta2", [](auto get) { return 1 - get("beta2"); })),
        rate(step.derived(
            [](auto get) { return get("lr") / (1 - pow(get("beta1"), get("step"))); })),
        correction(
            step.derived([](auto get) { return sqrt(1 - pow(get("beta2"), get("step"))); })) {}

  Value mean_share, power_share, rate, correction;
};

Value kept_by_decay(const Step& step) {
  return step.shared("kept", [](auto get) { return 1 - get("lr") * get("weight_decay"); });
}

Value adam_update(const Step& step, const Value& parameter, const Value& grad) {
  const auto [mean_share, power_share, rate, correction] = AdamNumbers(step);
  const Value old_mean = step.read("exp_avgs");
  const Value mean = step.write("exp_avgs", old_mean + (grad - old_mean) * mean_share);
  Value power = step.write(
      "exp_avg_sqs", step.read("exp_avg_sqs") * step.number("beta2") + power_share * grad * grad);
  if (step.flag("amsgrad"))
    power = step.write("max_exp_avg_sqs", max(step.read("max_exp_avg_sqs"), power));
  return parameter - rate * mean / (sqrt(power) / correction + step.number("eps"));
}

template <bool kDecoupled>
void adam(Step& step) {
  const auto numbers = [&] {
    const auto [mean_share, power_share, rate, correction] = AdamNumbers(step);
    return Values{kDecoupled ? constant_like(rate, 0) : step.number("weight_decay"),
                  kDecoupled ? kept_by_decay(step) : constant_like(rate, 1),
                  mean_share,
                  step.number("beta2"),
                  power_share,
                  rate,
                  correction,
                  step.number("eps")};
  };
  if (!step.flag("amsgrad") && step.by_kernel(kernels::kAdam, {"exp_avgs", "exp_avg_sqs"}, numbers))
    return;
  step.for_each_parameter([&](const Value& parameter, const Value& grad) {
    return kDecoupled ? adam_update(step, parameter * kept_by_decay(step), grad)
                      : adam_update(step, parameter, with_decay(step, parameter, grad));
  });
}

void sgd(Step& step) {
  constexpr const char* kVelocities = "momentum_buffer_list";
  const bool has_momentum = step.has(kVelocities);
  const auto share = [&] {
    return step.shared("1 - dampening", [](auto get) { return 1 - get("dampening"); });
  };
  // As an argument, so that the first step needs no program of its own.
  const Value is_first = tensor::scalar(step.flag("is_first_step") ? 1 : 0, DType::kF32);
  const auto numbers = [&] {
    return Values{step.number("weight_decay"), step.number("lr"), step.number("momentum"), share(),
                  is_first};
  };
  if (step.by_kernel(kernels::kSgd, std::vector(has_momentum ? 1 : 0, kVelocities), numbers,
                     {has_momentum ? 1 : 0, step.flag("nesterov") ? 1 : 0})) {
    return;
  }
  step.for_each_parameter([&](const Value& parameter, const Value& given_grad) {
    Value grad = with_decay(step, parameter, given_grad);
    if (has_momentum) {
      const Value momentum = step.number("momentum");
      const Value velocity = step.write(
          kVelocities,
          select(is_first == 1, grad, step.read(kVelocities) * momentum + grad * share()));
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
    const runtime::DeviceScope scope(step.device_index());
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
