// One call of a fused optimizer: its arguments by name, as they apply to one parameter at a time.
#pragma once

#include <map>

#include "ops/lowering.h"

namespace lockstep::ops {

// Names must be literals.
class OptimizerStep {
 public:
  OptimizerStep(const c10::FunctionSchema& schema, Arguments arguments)
      : schema_(schema), arguments_(arguments) {}

  size_t parameter_count() const { return (*this)["self"].toListRef().size(); }
  bool takes(const char* name) const { return schema_.argumentIndexWithName(name).has_value(); }
  bool is_given(const char* tensor) const {
    return detail::tensor_or_undefined((*this)[tensor]).defined();
  }
  bool has(const char* list) const { return !(*this)[list].toListRef().empty(); }
  bool flag(const char* name) const { return (*this)[name].toBool(); }
  bool is_zero(const char* name) const { return (*this)[name].toDouble() == 0; }

  // Sets each parameter to `update(parameter, grad)`, with the gradient unscaled and signed.
  void for_each_parameter(const std::function<Value(const Value&, const Value&)>& update);
  // Otherwise, this chooses the parameter that the functions below are about.
  void turn_to(size_t index) { index_ = index; }
  // From now on "step" is this f64, which may be a vector for several parameters, unless it is
  // empty.
  void count_with(Value counts) { counts_ = std::move(counts); }

  const Tensor& tensor_in(const char* list) const {
    return (*this)[list].toListRef().at(index_).toTensor();
  }
  Value read(const char* list) const;
  // Returns `value`.
  Value write(const char* list, Value value) const;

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
      if (counts_ && name == std::string_view("step")) return counts_;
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

 private:
  c10::IValue number_called(const char* name) const {
    return name == std::string_view("step") ? tensor_in("state_steps") : (*this)[name];
  }
  const c10::IValue& operator[](const char* name) const;

  using Position = std::pair<const char*, size_t>;

  const c10::FunctionSchema& schema_;
  Arguments arguments_;
  mutable std::map<std::pair<std::string_view, DType>, Value> shared_;
  mutable std::vector<Position> positions_;
  Value skips_;
  Value counts_;
  size_t index_ = 0;
  DType dtype_ = DType::kF32;
};

struct AdamNumbers {
  explicit AdamNumbers(const OptimizerStep& step);
  // What is left of a parameter after a decay that is decoupled from its gradient.
  static Value kept_by_decay(const OptimizerStep& step);

  // The gradient's shares of exp_avg and exp_avg_sq, the corrected rate, and the root of
  // exp_avg_sq's correction.
  Value mean_share, square_share, rate, correction;
};

struct SgdNumbers {
  static constexpr const char* kVelocities = "momentum_buffer_list";
  // The gradient's share of a velocity.
  static Value share(const OptimizerStep& step);
  // An argument of the program, so that the first step needs no program of its own.
  static Value is_first(const OptimizerStep& step);
};

}  // namespace lockstep::ops
