// Batch norm and layer norm. Both standardise over some dims, then scale and shift along others.

#include "ops/hooks.h"

namespace lockstep::ops {
namespace {

using OutputMask = std::array<bool, 3>;

class Norm {
 public:
  // Statistics are taken over `reduced`. The weight and bias run along `affine`.
  Norm(const Value& input, Ints reduced, Ints affine)
      : input_dtype_(input.dtype()),
        x_(to_math(input)),
        reduced_(std::move(reduced)),
        affine_(std::move(affine)) {
    require(is_float(input_dtype_) && count() > 0, kShapesOrDTypes);
  }

  double count() const {
    return static_cast<double>(graph::product(graph::pick(x_.dims(), reduced_)));
  }
  Value average(const Value& x) const { return sum(x, reduced_) / count(); }
  Value mean() const { return average(x_); }
  // Takes out its rounding, so that the mean of equal numbers is that number.
  Value refined(const Value& mean) const { return mean + average(x_ - spread(mean)); }
  Value variance(const Value& mean) const { return average(square(x_ - spread(mean))); }

  Value inverse_std(const Value& variance, double epsilon) const {
    return rsqrt(variance + tensor::scalar(epsilon, x_.dtype()));
  }

  // Checks the parameters, which may be f32 beside a 16-bit input, and returns their dtype.
  DType parameter_dtype(std::initializer_list<Value> parameters) const {
    optional<DType> dtype;
    for (const Value& parameter : parameters) {
      if (!parameter) continue;
      require(parameter.dims() == graph::pick(x_.dims(), affine_) &&
                  parameter.dtype() == dtype.value_or(parameter.dtype()) &&
                  (parameter.dtype() == input_dtype_ || parameter.dtype() == x_.dtype()),
              kShapesOrDTypes);
      dtype = parameter.dtype();
    }
    return dtype.value_or(input_dtype_);
  }

  Value forward(const Value& mean, const Value& inverse_std, const Value& weight,
                const Value& bias) const {
    const Value y = weighted(standardised(mean, inverse_std), weight);
    return convert(bias ? y + along_affine(bias) : y, input_dtype_);
  }

  // `own_statistics` says whether the mean and deviation were computed from this very input.
  Values backward(const Value& grad_output, const Value& mean, const Value& inverse_std,
                  const Value& weight, bool own_statistics, DType parameter_dtype,
                  OutputMask wanted) const {
    require(grad_output.dims() == x_.dims() && grad_output.dtype() == input_dtype_, kShapes);
    const Value grad = to_math(grad_output);
    const Value z = standardised(mean, inverse_std);
    const Ints batch = graph::other_dims(x_.rank(), affine_);
    const Value grad_weight = sum(grad * z, batch);
    const Value grad_bias = sum(grad, batch);

    Value g = weighted(grad, weight);
    if (own_statistics && batch == reduced_) {
      // The weight is constant over the reduced dims, so those two sums serve again.
      g = weighted(grad - spread(grad_bias / count()) - z * spread(grad_weight / count()), weight);
    } else if (own_statistics) {
      g = g - spread(average(g)) - z * spread(average(g * z));
    }
    return {wanted[0] ? convert(g * spread(inverse_std), input_dtype_) : Value(),
            wanted[1] ? convert(grad_weight, parameter_dtype) : Value(),
            wanted[2] ? convert(grad_bias, parameter_dtype) : Value()};
  }

 private:
  Value spread(const Value& statistic) const {
    const Ints dims = graph::pick(x_.dims(), graph::other_dims(x_.rank(), reduced_));
    require(statistic && statistic.size() == graph::product(dims), kShapes);
    return unreduce(reshape(convert(statistic, x_.dtype()), dims), x_, reduced_);
  }

  Value along_affine(const Value& parameter) const {
    return broadcast_in_dims(to_math(parameter), x_.dims(), affine_);
  }

  Value weighted(const Value& x, const Value& weight) const {
    return weight ? x * along_affine(weight) : x;
  }

  Value standardised(const Value& mean, const Value& inverse_std) const {
    return (x_ - spread(mean)) * spread(inverse_std);
  }

  DType input_dtype_;
  Value x_;
  Ints reduced_;
  Ints affine_;
};

Norm per_channel(const Tensor& input) {
  require(input.dim() >= 2 && input.numel() > 0, kShapes);
  return {tensor::read(input), graph::other_dims(input.dim(), Ints{1}), {1}};
}

void update_running(const Tensor& running, const Value& old, const Value& latest, double momentum) {
  if (!old) return;
  const Value weight = tensor::scalar(momentum, latest.dtype());
  tensor::write(running, convert(to_math(old) * (1 - weight) + latest * weight, old.dtype()));
}

Values batch_norm(Outputs& out, const Tensor& input, const Value& weight, const Value& bias,
                  const Tensor& running_mean, const Tensor& running_var, bool training,
                  double momentum, double epsilon) {
  const Norm norm = per_channel(input);
  const Value old_mean = running_mean.defined() ? tensor::read(running_mean) : Value();
  const Value old_var = running_var.defined() ? tensor::read(running_var) : Value();
  const DType dtype = norm.parameter_dtype({weight, bias, old_mean, old_var});
  require(training || (old_mean && old_var), "no running statistics");
  out.declare_like(0, input, input.suggest_memory_format());
  if (!training) {
    const Value nothing = graph::zeros({dtype, {0}});
    return {norm.forward(old_mean, norm.inverse_std(to_math(old_var), epsilon), weight, bias),
            nothing, nothing};
  }
  const Value mean = norm.mean();
  const Value variance = norm.variance(mean);
  const Value inverse_std = norm.inverse_std(variance, epsilon);
  update_running(running_mean, old_mean, mean, momentum);
  update_running(running_var, old_var, variance * (norm.count() / (norm.count() - 1)), momentum);
  return {norm.forward(mean, inverse_std, weight, bias), convert(mean, dtype),
          convert(inverse_std, dtype)};
}

Values batch_norm_without_stats(Outputs& out, const Tensor& input, const Value& weight,
                                const Value& bias, bool training, double momentum, double epsilon) {
  return batch_norm(out, input, weight, bias, {}, {}, training, momentum, epsilon);
}

// The last result is space that only cuDNN needs.
Values batch_norm_with_update(Outputs& out, const Tensor& input, const Value& weight,
                              const Value& bias, const Tensor& running_mean,
                              const Tensor& running_var, double momentum, double epsilon) {
  Values results =
      batch_norm(out, input, weight, bias, running_mean, running_var, true, momentum, epsilon);
  results.push_back(graph::zeros({DType::kU8, {0}}));
  return results;
}

Values batch_norm_backward(Outputs& out, const Value& grad, const Tensor& input,
                           const Value& weight, const Value& running_mean, const Value& running_var,
                           const Value& saved_mean, const Value& saved_inverse_std, bool training,
                           double epsilon, OutputMask wanted) {
  const Norm norm = per_channel(input);
  const DType dtype = norm.parameter_dtype({weight, running_mean, running_var});
  require(training || running_var, "no running statistics");
  if (wanted[0]) out.declare_like(0, input, input.suggest_memory_format());
  return norm.backward(
      grad, training ? saved_mean : running_mean,
      training ? saved_inverse_std : norm.inverse_std(to_math(running_var), epsilon), weight,
      training, dtype, wanted);
}

Norm per_row(const Value& input, at::IntArrayRef row) {
  const int64_t first = input.rank() - std::ssize(row);
  require(!row.empty() && first >= 0 && at::IntArrayRef(input.dims()).slice(first) == row, kShapes);
  const Ints dims = graph::range(first, input.rank());
  return {input, dims, dims};
}

Values layer_norm(const Value& input, at::IntArrayRef row, const Value& weight, const Value& bias,
                  double epsilon) {
  const Norm norm = per_row(input, row);
  const DType dtype = norm.parameter_dtype({weight, bias});
  Ints kept = input.dims();
  std::fill(kept.end() - std::ssize(row), kept.end(), 1);
  if (const Values results = hooks::layer_norm(input, row, weight, bias, epsilon);
      !results.empty()) {
    return {convert(results[0], input.dtype()), convert(results[1], dtype),
            convert(results[2], dtype)};
  }
  const Value mean = norm.refined(norm.mean());
  const Value inverse_std = norm.inverse_std(norm.variance(mean), epsilon);
  return {norm.forward(mean, inverse_std, weight, bias), reshape(convert(mean, dtype), kept),
          reshape(convert(inverse_std, dtype), kept)};
}

Values layer_norm_backward(const Value& grad, const Value& input, at::IntArrayRef row,
                           const Value& mean, const Value& inverse_std, const Value& weight,
                           const Value& bias, OutputMask wanted) {
  const Norm norm = per_row(input, row);
  const DType dtype = norm.parameter_dtype({weight, bias});
  Values results = hooks::layer_norm_backward(grad, input, row, mean, inverse_std, weight);
  if (results.empty()) return norm.backward(grad, mean, inverse_std, weight, true, dtype, wanted);
  for (size_t i = 0; i < results.size(); ++i)
    results[i] = wanted.at(i) ? convert(results[i], i == 0 ? input.dtype() : dtype) : Value();
  return results;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  lower(m, "native_batch_norm", batch_norm);
  lower(m, "_native_batch_norm_legit", batch_norm);
  lower(m, "_native_batch_norm_legit.no_stats", batch_norm_without_stats);
  lower(m, "native_batch_norm_backward", batch_norm_backward);
  lower(m, "native_layer_norm", layer_norm);
  lower(m, "native_layer_norm_backward", layer_norm_backward);
  lower(m, "_batch_norm_with_update", batch_norm_with_update);
  lower(m, "batch_norm_backward", batch_norm_backward);
}

}  // namespace lockstep::ops
