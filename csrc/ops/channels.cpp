#include "ops/channels.h"

#include "ops/hooks.h"

namespace lockstep::ops {

DType parameter_dtype(const Value& input, std::initializer_list<Value> parameters) {
  require(is_float(input.dtype()), kShapesOrDTypes);
  optional<DType> dtype;
  for (const Value& parameter : parameters) {
    if (!parameter) continue;
    require(
        parameter.dtype() == dtype.value_or(parameter.dtype()) &&
            (parameter.dtype() == input.dtype() || parameter.dtype() == math_type(input.dtype())),
        kShapesOrDTypes);
    dtype = parameter.dtype();
  }
  return dtype.value_or(input.dtype());
}

DType parameter_dtype(const Value& input, graph::IntSpan dims,
                      std::initializer_list<Value> parameters) {
  for (const Value& parameter : parameters)
    require(!parameter || std::ranges::equal(parameter.dims(), dims), kShapesOrDTypes);
  return parameter_dtype(input, parameters);
}

Value inverse_std_of(const Value& variance, double epsilon) {
  return rsqrt(variance + tensor::scalar(epsilon, variance.dtype()));
}

Channels::Channels(Value x, bool is_per_sample) : x_(std::move(x)) {
  const Ints kept = graph::range(is_per_sample ? 0 : 1, 2);
  dims_ = graph::pick(x_.dims(), kept);
  reduced_ = graph::other_dims(x_.rank(), kept);
}

double Channels::count() const {
  return static_cast<double>(graph::product(graph::pick(x_.dims(), reduced_)));
}

Value Channels::spread(const Value& statistic) const { return unreduce(statistic, x_, reduced_); }

Values Channels::moments() const {
  if (Values results = hooks::channel_moments(*this); !results.empty()) return results;
  const Value mean = sum(x_, reduced_) / count();
  return {mean, sum(square(x_ - spread(mean)), reduced_) / count()};
}

Values Channels::gradient_sums(const Value& grad, const Value& centre) const {
  if (Values results = hooks::channel_gradient_sums(*this, grad, centre); !results.empty())
    return results;
  return {sum(grad, reduced_), sum(grad * (x_ - spread(centre)), reduced_)};
}

Value Channels::scaled(const Value& centre, const Value& scale) const {
  return (x_ - spread(centre)) * spread(scale);
}

}  // namespace lockstep::ops
