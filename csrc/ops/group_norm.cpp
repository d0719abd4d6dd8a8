// Group norm. Sums run over each channel first, and over a group's channels after.

#include "ops/channels.h"
#include "ops/lowering.h"

namespace lockstep::ops {
namespace {

// Statistics are kept as [sample, channel], with a group's value in each of its channels.
class Groups {
 public:
  Groups(const Value& input, int64_t samples, int64_t channels, int64_t area, int64_t groups)
      : dtype_(math_type(input.dtype())), dims_{samples, channels} {
    require(is_float(input.dtype()) && input.rank() >= 2 && groups > 0 && channels > 0 &&
                area > 0 && input.dim(0) == samples && input.dim(1) == channels &&
                channels % groups == 0 && input.size() == samples * channels * area,
            kShapesOrDTypes);
    grouped_ = {samples, groups, channels / groups};
  }

  // As [sample, group].
  Value average(const Value& x) const {
    return sum(reshape(x, grouped_), Ints{2}) / static_cast<double>(grouped_[2]);
  }
  Value repeated(const Value& per_group) const {
    require(per_group.size() == grouped_[0] * grouped_[1], kShapes);
    const Value table = reshape(convert(per_group, dtype_), Ints{grouped_[0], grouped_[1]});
    return reshape(broadcast_in_dims(table, grouped_, Ints{0, 1}), dims_);
  }
  Value for_each_sample(const Value& parameter, double absent) const {
    return broadcast(parameter ? to_math(parameter) : constant(dtype_, absent), dims_);
  }

 private:
  DType dtype_;
  Ints dims_;
  Ints grouped_;
};

Values group_norm(Outputs& out, const Tensor& given, const Value& weight, const Value& bias,
                  int64_t samples, int64_t channels, int64_t area, int64_t count, double epsilon) {
  const Value input = tensor::read(given);
  const Groups groups(input, samples, channels, area, count);
  const DType dtype = parameter_dtype(input, Ints{channels}, {weight, bias});
  const Channels each(to_math(input), true);
  const Values moments = each.moments();
  const Value mean = groups.average(moments[0]);
  const Value centre = groups.repeated(mean);
  const Value inverse_std =
      inverse_std_of(groups.average(moments[1] + square(moments[0] - centre)), epsilon);
  const Value scale = groups.repeated(inverse_std) * groups.for_each_sample(weight, 1);
  const Value y = each.scaled(centre, scale) + each.spread(groups.for_each_sample(bias, 0));
  out.declare_like(0, given, given.suggest_memory_format());
  return {y, convert(mean, dtype), convert(inverse_std, dtype)};
}

Values group_norm_backward(Outputs& out, const Value& given_grad, const Tensor& given,
                           const Value& mean, const Value& given_inverse_std, const Value& weight,
                           int64_t samples, int64_t channels, int64_t area, int64_t count,
                           std::array<bool, 3> wanted) {
  const Value input = tensor::read(given);
  const Groups groups(input, samples, channels, area, count);
  const DType dtype = parameter_dtype(input, {mean, weight});
  require(given_grad.shape() == input.shape() && (!weight || weight.dims() == Ints{channels}),
          kShapes);
  const Value grad = to_math(given_grad);
  const Value inverse_std = groups.repeated(given_inverse_std);
  const Value centre = groups.repeated(mean);
  const Channels each(to_math(input), true);
  const Values sums = each.gradient_sums(grad, centre);
  const Value& of_bias = sums[0];
  const Value of_weight = sums[1] * inverse_std;
  const Value scale = groups.for_each_sample(weight, 1);
  const auto averaged = [&](const Value& totals) {
    return groups.repeated(groups.average(totals * scale)) / each.count();
  };
  const Value of_z = grad * each.spread(scale) - each.spread(averaged(of_bias)) -
                     each.scaled(centre, averaged(of_weight) * inverse_std);
  if (wanted[0]) out.declare_like(0, given, given.suggest_memory_format());
  return {wanted[0] ? of_z * each.spread(inverse_std) : Value(),
          wanted[1] ? convert(sum(of_weight, Ints{0}), dtype) : Value(),
          wanted[2] ? convert(sum(of_bias, Ints{0}), dtype) : Value()};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  lower(m, "native_group_norm", group_norm);
  lower(m, "native_group_norm_backward", group_norm_backward);
}

}  // namespace lockstep::ops
