// Group norm. Sums run over each channel first and over a group's channels after, so the input is
// never reshaped, and may stay channels-last.

#include "ops/lowering.h"

namespace lockstep::ops {
namespace {

// Statistics are kept as [sample, channel], with a group's value in each of its channels.
class Groups {
 public:
  Groups(const Value& input, int64_t samples, int64_t channels, int64_t area, int64_t groups)
      : x(to_math(input)), space_(graph::range(2, input.rank())) {
    require(is_float(input.dtype()) && input.rank() >= 2 && groups > 0 && channels > 0 &&
                area > 0 && input.dim(0) == samples && input.dim(1) == channels &&
                channels % groups == 0 && input.size() == samples * channels * area,
            kShapesOrDTypes);
    grouped_ = {samples, groups, channels / groups};
    count_ = static_cast<double>(area * grouped_[2]);
  }

  Value per_channel(const Value& terms) const { return sum(terms, space_); }
  // As [sample, group].
  Value average(const Value& sums) const { return sum(reshape(sums, grouped_), Ints{2}) / count_; }
  Value repeated(const Value& per_group) const {
    require(per_group.size() == grouped_[0] * grouped_[1], kShapes);
    const Value table = reshape(convert(per_group, x.dtype()), Ints{grouped_[0], grouped_[1]});
    return reshape(broadcast_in_dims(table, grouped_, Ints{0, 1}), Ints{x.dim(0), x.dim(1)});
  }
  Value spread(const Value& statistic) const { return unreduce(statistic, x, space_); }
  Value for_each_sample(const Value& parameter, double absent) const {
    require(!parameter || parameter.dims() == Ints{x.dim(1)}, kShapes);
    return broadcast(parameter ? to_math(parameter) : constant_like(x, absent),
                     Ints{x.dim(0), x.dim(1)});
  }

  Value x;

 private:
  Ints space_;
  Ints grouped_;
  double count_;
};

// They may be f32 beside a 16-bit input.
DType parameter_dtype(const Value& input, const Value& weight, const Value& bias = {}) {
  const DType dtype = (weight ? weight : (bias ? bias : input)).dtype();
  require((dtype == input.dtype() || dtype == math_type(input.dtype())) &&
              (!bias || bias.dtype() == dtype),
          kMixedDTypes);
  return dtype;
}

Values group_norm(Outputs& out, const Tensor& given, const Value& weight, const Value& bias,
                  int64_t samples, int64_t channels, int64_t area, int64_t count, double epsilon) {
  const Value input = tensor::read(given);
  const Groups groups(input, samples, channels, area, count);
  const DType dtype = parameter_dtype(input, weight, bias);
  const Value mean = groups.average(groups.per_channel(groups.x));
  const Value centred = groups.x - groups.spread(groups.repeated(mean));
  const Value inverse_std = rsqrt(groups.average(groups.per_channel(square(centred))) +
                                  tensor::scalar(epsilon, mean.dtype()));
  const Value scale = groups.repeated(inverse_std) * groups.for_each_sample(weight, 1);
  const Value y = centred * groups.spread(scale) + groups.spread(groups.for_each_sample(bias, 0));
  out.declare_like(0, given, given.suggest_memory_format());
  return {y, convert(mean, dtype), convert(inverse_std, dtype)};
}

Values group_norm_backward(Outputs& out, const Value& given_grad, const Tensor& given,
                           const Value& mean, const Value& given_inverse_std, const Value& weight,
                           int64_t samples, int64_t channels, int64_t area, int64_t count,
                           std::array<bool, 3> wanted) {
  const Value input = tensor::read(given);
  const Groups groups(input, samples, channels, area, count);
  const DType dtype = parameter_dtype(input, weight, mean);
  require(given_grad.shape() == input.shape(), kShapes);
  const Value grad = to_math(given_grad);
  const Value inverse_std = groups.repeated(given_inverse_std);
  const Value z = (groups.x - groups.spread(groups.repeated(mean))) * groups.spread(inverse_std);
  const Value of_bias = groups.per_channel(grad);
  const Value of_weight = groups.per_channel(grad * z);
  const Value scale = groups.for_each_sample(weight, 1);
  const auto averaged = [&](const Value& sums) {
    return groups.spread(groups.repeated(groups.average(sums * scale)));
  };
  const Value of_z = grad * groups.spread(scale) - averaged(of_bias) - z * averaged(of_weight);
  if (wanted[0]) out.declare_like(0, given, given.suggest_memory_format());
  return {wanted[0] ? of_z * groups.spread(inverse_std) : Value(),
          wanted[1] ? convert(sum(of_weight, Ints{0}), dtype) : Value(),
          wanted[2] ? convert(sum(of_bias, Ints{0}), dtype) : Value()};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  lower(m, "native_group_norm", group_norm);
  lower(m, "native_group_norm_backward", group_norm_backward);
}

}  // namespace lockstep::ops
