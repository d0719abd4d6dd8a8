// Batch norm, layer norm and RMS norm. Each standardises over some dims, then scales along others.

#include <cfloat>

#include "ops/channels.h"
#include "ops/hooks.h"

namespace lockstep::ops {
namespace {

using OutputMask = std::array<bool, 3>;

// A saved statistic as the arithmetic on `x` takes it.
Value restored(const Value& statistic, const Value& x, graph::IntSpan dims) {
  require(statistic && statistic.size() == graph::product(dims), kShapes);
  return reshape(convert(statistic, x.dtype()), dims);
}

// `results` are the gradients of the input, the weight and the bias.
Values wanted_of(Values results, OutputMask wanted, const Value& input, DType parameter_dtype) {
  for (size_t i = 0; i < results.size(); ++i)
    results[i] =
        wanted.at(i) ? convert(results[i], i == 0 ? input.dtype() : parameter_dtype) : Value();
  return results;
}

Channels channels_of(const Value& input) {
  require(input.rank() >= 2 && input.size() > 0, kShapes);
  return {to_math(input), false};
}

void update_running(const Tensor& running, const Value& old, const Value& latest, double momentum) {
  if (!old) return;
  const Value weight = tensor::scalar(momentum, latest.dtype());
  tensor::write(running, convert(to_math(old) * (1 - weight) + latest * weight, old.dtype()));
}

Values batch_norm(Outputs& out, const Tensor& given, const Value& weight, const Value& bias,
                  const Tensor& running_mean, const Tensor& running_var, bool training,
                  double momentum, double epsilon) {
  const Value input = tensor::read(given);
  const Channels channels = channels_of(input);
  const Value old_mean = running_mean.defined() ? tensor::read(running_mean) : Value();
  const Value old_var = running_var.defined() ? tensor::read(running_var) : Value();
  const DType dtype = parameter_dtype(input, channels.dims(), {weight, bias, old_mean, old_var});
  require(training || (old_mean && old_var), "no running statistics");
  out.declare_like(0, given, given.suggest_memory_format());
  const Values moments =
      training ? channels.moments() : Values{to_math(old_mean), to_math(old_var)};
  const Value inverse_std = inverse_std_of(moments[1], epsilon);
  const Value scaled =
      channels.scaled(moments[0], weight ? inverse_std * to_math(weight) : inverse_std);
  const Value y = convert(bias ? scaled + channels.spread(to_math(bias)) : scaled, input.dtype());
  if (!training) {
    const Value nothing = graph::zeros({dtype, {0}});
    return {y, nothing, nothing};
  }
  update_running(running_mean, old_mean, moments[0], momentum);
  update_running(running_var, old_var, moments[1] * (channels.count() / (channels.count() - 1)),
                 momentum);
  return {y, convert(moments[0], dtype), convert(inverse_std, dtype)};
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

Values batch_norm_backward(Outputs& out, const Value& given_grad, const Tensor& given,
                           const Value& weight, const Value& running_mean, const Value& running_var,
                           const Value& saved_mean, const Value& saved_inverse_std, bool training,
                           double epsilon, OutputMask wanted) {
  const Value input = tensor::read(given);
  const Channels channels = channels_of(input);
  const DType dtype = parameter_dtype(input, channels.dims(), {weight, running_mean, running_var});
  require(training || running_var, "no running statistics");
  require(given_grad.shape() == input.shape(), kShapes);
  if (wanted[0]) out.declare_like(0, given, given.suggest_memory_format());
  const Value mean = restored(training ? saved_mean : running_mean, channels.x(), channels.dims());
  const Value inverse_std = training ? restored(saved_inverse_std, channels.x(), channels.dims())
                                     : inverse_std_of(to_math(running_var), epsilon);
  Value grad = to_math(given_grad);
  const Values sums = channels.gradient_sums(grad, mean);
  const Value of_weight = sums[1] * inverse_std;
  if (training) {
    grad = grad - channels.spread(sums[0] / channels.count()) -
           channels.scaled(mean, of_weight / channels.count() * inverse_std);
  }
  grad = grad * channels.spread(weight ? inverse_std * to_math(weight) : inverse_std);
  return wanted_of({grad, of_weight, sums[0]}, wanted, input, dtype);
}

// A norm's input, as rows that span its last dims.
class Rows {
 public:
  Rows(const Value& input, at::IntArrayRef row) : x(to_math(input)), count_(graph::product(row)) {
    const int64_t first = input.rank() - std::ssize(row);
    require(!row.empty() && first >= 0 && at::IntArrayRef(input.dims()).slice(first) == row,
            kShapes);
    outer = graph::range(0, first);
    inner_ = graph::range(first, input.rank());
  }

  Value average(const Value& terms) const {
    return sum(terms, inner_) / static_cast<double>(count_);
  }
  Value with_kept_dims(const Value& statistic) const {
    return reshape(statistic, graph::joined(statistic.dims(), Ints(inner_.size(), 1)));
  }
  Value spread(const Value& statistic) const {
    return unreduce(restored(statistic, x, graph::pick(x.dims(), outer)), x, inner_);
  }
  Value each(const Value& parameter) const {
    return broadcast_in_dims(to_math(parameter), x.dims(), inner_);
  }
  Value weighted(const Value& terms, const Value& weight) const {
    return weight ? terms * each(weight) : terms;
  }
  // An RMS norm's mean is empty.
  Value standardised(const Value& mean, const Value& inverse_std) const {
    return (mean ? x - spread(mean) : x) * spread(inverse_std);
  }

  Value x;
  Ints outer;

 private:
  int64_t count_;
  Ints inner_;
};

Values layer_norm(const Value& input, at::IntArrayRef row, const Value& weight, const Value& bias,
                  double epsilon) {
  const Rows rows(input, row);
  const DType dtype = parameter_dtype(input, row, {weight, bias});
  require(graph::product(row) > 0, kShapesOrDTypes);
  Values results = hooks::layer_norm(input, row, weight, bias, epsilon, true);
  if (results.empty()) {
    const Value rough = rows.average(rows.x);
    // Takes out its rounding, so that the mean of equal numbers is that number.
    const Value mean = rough + rows.average(rows.x - rows.spread(rough));
    const Value inverse_std =
        inverse_std_of(rows.average(square(rows.x - rows.spread(mean))), epsilon);
    const Value y = rows.weighted(rows.standardised(mean, inverse_std), weight);
    results = {bias ? y + rows.each(bias) : y, rows.with_kept_dims(mean),
               rows.with_kept_dims(inverse_std)};
  }
  return {convert(results[0], input.dtype()), convert(results[1], dtype),
          convert(results[2], dtype)};
}

Values rows_backward(const Value& given_grad, const Value& input, at::IntArrayRef row,
                     const Value& mean, const Value& inverse_std, const Value& weight,
                     const Value& bias, OutputMask wanted) {
  const Rows rows(input, row);
  const DType dtype = parameter_dtype(input, row, {weight, bias});
  require(given_grad.shape() == input.shape(), kShapes);
  Values results = hooks::layer_norm_backward(given_grad, input, row, mean, inverse_std, weight);
  if (results.empty()) {
    const Value grad = to_math(given_grad);
    const Value z = rows.standardised(mean, inverse_std);
    const Value g = rows.weighted(grad, weight);
    const Value centred = mean ? g - rows.spread(rows.average(g)) : g;
    const Value of_z = centred - z * rows.spread(rows.average(g * z));
    results = {of_z * rows.spread(inverse_std), sum(grad * z, rows.outer), sum(grad, rows.outer)};
  }
  return wanted_of(std::move(results), wanted, input, dtype);
}

Values layer_norm_backward(const Value& grad, const Value& input, at::IntArrayRef row,
                           const Value& mean, const Value& inverse_std, const Value& weight,
                           const Value& bias, OutputMask wanted) {
  require(mean && graph::product(row) > 0, kShapes);
  return rows_backward(grad, input, row, mean, inverse_std, weight, bias, wanted);
}

Values rms_norm(const Value& input, at::IntArrayRef row, const Value& weight,
                optional<double> given_epsilon) {
  const Rows rows(input, row);
  parameter_dtype(input, row, {weight});  // For its checks.
  const double epsilon =
      given_epsilon.value_or(input.dtype() == DType::kF64 ? DBL_EPSILON : FLT_EPSILON);
  if (const Values found = hooks::layer_norm(input, row, weight, {}, epsilon, false);
      !found.empty())
    return {convert(found[0], input.dtype()), found[2]};
  const Value inverse_root = inverse_std_of(rows.average(square(rows.x)), epsilon);
  return {convert(rows.weighted(rows.standardised({}, inverse_root), weight), input.dtype()),
          rows.with_kept_dims(inverse_root)};
}

Values rms_norm_backward(const Value& grad, const Value& input, at::IntArrayRef row,
                         const Value& inverse_root, const Value& weight,
                         std::array<bool, 2> wanted) {
  const Values all =
      rows_backward(grad, input, row, {}, inverse_root, weight, {}, {wanted[0], wanted[1]});
  return {all[0], all[1]};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  lower(m, "native_batch_norm", batch_norm);
  lower(m, "_native_batch_norm_legit", batch_norm);
  lower(m, "_native_batch_norm_legit.no_stats", batch_norm_without_stats);
  lower(m, "native_batch_norm_backward", batch_norm_backward);
  lower(m, "native_layer_norm", layer_norm);
  lower(m, "native_layer_norm_backward", layer_norm_backward);
  lower(m, "_fused_rms_norm", rms_norm);
  lower(m, "_fused_rms_norm_backward", rms_norm_backward);
  lower(m, "_batch_norm_with_update", batch_norm_with_update);
  lower(m, "batch_norm_backward", batch_norm_backward);
}

}  // namespace lockstep::ops
