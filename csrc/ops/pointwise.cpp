#include "ops/pointwise.h"

namespace lockstep::ops::detail {
namespace {

int domain_of(DType dtype) {
  if (is_float(dtype)) return kFloats;
  if (is_integer(dtype)) return kIntegers;
  if (is_complex(dtype)) return kComplex;
  return dtype == DType::kBool ? kBools : 0;
}

}  // namespace

Operands::Operands(at::ScalarType common, int domain, Arguments arguments, const Outputs& outputs)
    : common_(tensor::find_dtype(common).value_or(DType::kToken)),
      round_scalars_((domain & kRoundScalars) != 0),
      cast_scalars_((domain & kCastScalars) != 0),
      factor_((domain & kSingleFactor) != 0 ? &arguments[1] : nullptr),
      sizes_(outputs[0].sizes()) {
  require((domain & domain_of(common_)) != 0, kDType);
}

Value Operands::value(const c10::IValue& argument) const {
  if (argument.isNone()) return {};
  const DType scalar_type = round_scalars_ ? common_ : math_type(common_);
  if (argument.isScalar()) {
    return to_math((cast_scalars_ ? tensor::scalar : tensor::checked_scalar)(argument.toScalar(),
                                                                             scalar_type));
  }
  const Tensor& given = argument.toTensor();
  if (!given.defined()) return {};
  if (given.is_cpu()) return to_math(tensor::scalar(given.item(), scalar_type));
  const bool is_scalar = given.dim() == 0 || (&argument == factor_ && given.numel() == 1);
  return spread(to_math(convert(tensor::read(given), is_scalar ? scalar_type : common_)));
}

Mask Operands::mask(const c10::IValue& argument) const {
  return {spread(tensor::read(argument.toTensor()))};
}

Alpha Operands::alpha(const c10::IValue& argument) const {
  // A float that happens to be 1 this step stays an argument, or it would cause a compile.
  if (argument.isInt() && argument.toInt() == 1) return {};
  return {value(argument)};
}

Value Operands::finish(const Value& result) const {
  return broadcast(result.dtype() == DType::kBool ? result : convert(result, common_), sizes_);
}

Value Operands::spread(const Value& operand) const {
  return operand.rank() == 0 ? operand : broadcast(operand, sizes_);
}

}  // namespace lockstep::ops::detail
