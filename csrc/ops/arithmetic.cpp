// Elementwise arithmetic and rounding.

#include <ATen/ops/add_meta.h>
#include <ATen/ops/addcdiv_meta.h>
#include <ATen/ops/addcmul_meta.h>
#include <ATen/ops/ceil_meta.h>
#include <ATen/ops/clamp_max_meta.h>
#include <ATen/ops/clamp_meta.h>
#include <ATen/ops/clamp_min_meta.h>
#include <ATen/ops/copysign_meta.h>
#include <ATen/ops/div_meta.h>
#include <ATen/ops/floor_meta.h>
#include <ATen/ops/fmax_meta.h>
#include <ATen/ops/fmin_meta.h>
#include <ATen/ops/fmod_meta.h>
#include <ATen/ops/frac_meta.h>
#include <ATen/ops/heaviside_meta.h>
#include <ATen/ops/lerp_meta.h>
#include <ATen/ops/maximum_meta.h>
#include <ATen/ops/minimum_meta.h>
#include <ATen/ops/mul_meta.h>
#include <ATen/ops/neg_meta.h>
#include <ATen/ops/pow_meta.h>
#include <ATen/ops/reciprocal_meta.h>
#include <ATen/ops/remainder_meta.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/round_meta.h>
#include <ATen/ops/sgn_meta.h>
#include <ATen/ops/sign_meta.h>
#include <ATen/ops/signbit_meta.h>
#include <ATen/ops/sub_meta.h>
#include <ATen/ops/trunc_meta.h>

#include "ops/flooring.h"
#include "ops/hooks.h"
#include "ops/pointwise.h"
#include "ops/sparse_rows.h"

namespace lockstep::ops {
namespace {

Value add(const Value& a, const Value& b, const Alpha& alpha) {
  const Value term = alpha.times(b);
  if (Value sum = with_sparse_rows(a, term, false)) return sum;
  if (Value sum = hooks::add(a, term)) return sum;
  return a + term;
}

Value sub(const Value& a, const Value& b, const Alpha& alpha) {
  const Value term = alpha.times(b);
  if (Value difference = with_sparse_rows(a, term, true)) return difference;
  return a - term;
}

Value addcmul(const Value& x, const Value& a, const Value& b, const Alpha& scale) {
  return x + scale.times(a) * b;
}

Value addcdiv(const Value& x, const Value& a, const Value& b, const Alpha& scale) {
  return x + scale.times(a) / b;
}

// Measures from the nearer end, so that weights 0 and 1 are exact.
Value lerp(const Value& start, const Value& end, const Value& weight) {
  const Value span = end - start;
  return select(abs(weight) < 0.5, start + weight * span, end - span * (1 - weight));
}

Value trunc(const Value& x) { return select(x < 0, ceil(x), floor(x)); }

Value sign(const Value& x) {
  return x.dtype() == DType::kBool ? x : convert(x > 0, x.dtype()) - convert(x < 0, x.dtype());
}

Value direction(const Value& x) {
  if (!is_complex(x.dtype())) return sign(x);
  const Value size = abs(x);
  const Value divisor = select(size == 0, 1, size);
  return complex(real(x) / divisor, imag(x) / divisor);
}

// XLA makes up a result for an integer divided by zero.
Value safe_divisor(const Value& b) {
  const graph::Node& node = b.node();
  const bool is_known = node.op == graph::Op::kScalar && node.as<graph::op::Scalar>().bits != 0;
  if (is_float(b.dtype()) || is_known) return b;
  return check_that(b, b != 0, "ZeroDivisionError: an integer was divided by zero");
}

Value remainder(const Value& a, const Value& given_b) {
  const Value b = safe_divisor(given_b);
  const Value rest = a % b;
  return select(floors_differently(rest, b), rest + b, rest);
}

// By the sign bit, which zeros and NaN have too.
Value is_negative(const Value& x) {
  return reshape(reinterpret(flatten(x), x.dtype() == DType::kF32 ? DType::kI32 : DType::kI64),
                 x.dims()) < 0;
}

Value copysign(const Value& x, const Value& model) {
  return select(is_negative(model), -abs(x), abs(x));
}

// From the remainder, as Python does: 1 // 0.1 is 9 although 1 / 0.1 rounds to 10.
Value floor_divide(const Value& a, const Value& b) {
  const Value rest = a % b;
  const Value whole = round((a - rest) / b - convert(floors_differently(rest, b), a.dtype()));
  return select(b == 0, a / b, select(whole == 0, copysign(whole, a / b), whole));
}

Value rounded_div(const Value& a, const Value& b, optional<std::string_view> mode) {
  if (!mode) return a / b;
  require(mode == "trunc" || mode == "floor", "the rounding mode");
  if (is_float(a.dtype())) return mode == "trunc" ? trunc(a / b) : floor_divide(a, b);
  const Value divisor = safe_divisor(b);
  return mode == "trunc" ? a / divisor : floored_quotient(a, divisor);
}

// A zero that is known on the host gets eager's error, at its line.
template <class Meta>
struct SafeDivisor : Meta {
  void require_safe(const Tensor& divisor) const {
    require(at::isFloatingType(this->common_dtype()) || !divisor.is_cpu() ||
                divisor.to(this->common_dtype()).is_nonzero(),
            "an integer divisor of zero");
  }
};

template <class Meta>
struct RemainderMeta : SafeDivisor<Meta> {
  void meta(const Tensor& self, const Tensor& other) {
    Meta::meta(self, other);
    this->require_safe(other);
  }
};

struct RoundedDivMeta : SafeDivisor<at::meta::structured_div_Tensor_mode> {
  void meta(const Tensor& self, const Tensor& other, optional<std::string_view> mode) {
    SafeDivisor::meta(self, other, mode);
    require_safe(other);
  }
};

// By squaring, for each bit of the exponent. A negative one leaves only 1 and -1 whole.
Value raised(const Value& given_base, const Value& exponent) {
  if (is_float(given_base.dtype())) return pow(given_base, exponent);
  Value base = given_base;
  Value result = constant_like(base, 1);
  for (int64_t bit = 0; bit < (8 * byte_size(base.dtype())) - is_signed(base.dtype()); ++bit) {
    const Value mask = graph::integer_constant(base.dtype(), int64_t{1} << bit);
    result = result * select((exponent & mask) != 0, base, 1);
    base = base * base;
  }
  return select((exponent < 0) & (abs(given_base) != 1), 0, result);
}

auto unless_whole(Value (*rounding)(const Value&)) {
  return [rounding](const Value& x) { return is_float(x.dtype()) ? rounding(x) : x; };
}

// The common exponents select cheaper and more exact formulas, so they are structure.
Value power(const Value& x, const Scalar& exponent) {
  if (exponent.equal(0)) return constant_like(x, 1);
  if (exponent.equal(1)) return x;
  if (exponent.equal(2)) return x * x;
  if (exponent.equal(3)) return x * x * x;
  if (!is_float(x.dtype())) return raised(x, tensor::checked_scalar(exponent, x.dtype()));
  if (exponent.equal(0.5)) return sqrt(x);
  if (exponent.equal(-0.5)) return rsqrt(x);
  if (exponent.equal(-1)) return 1 / x;
  if (exponent.equal(-2)) return 1 / (x * x);
  return pow(x, tensor::scalar(exponent, x.dtype()));
}

struct ScalarBaseMeta : at::meta::structured_pow_Scalar {
  at::ScalarType common_dtype() const { return dtype; }

  void meta(const Scalar& base, const Tensor& exponent) {
    structured_pow_Scalar::meta(base, exponent);
    dtype = at::result_type(base, exponent);
    require(maybe_get_output(0).scalar_type() == dtype, kMixedDTypes);
  }

  at::ScalarType dtype = at::ScalarType::Undefined;
};

Value clamp(const Value& x, const Value& low, const Value& high) {
  const Value raised = low ? max(x, low) : x;
  return high ? min(raised, high) : raised;
}

// An integer bound beyond the dtype's range is no bound, and one beyond its other end is an error.
Value bound_of(const Value& x, const optional<Scalar>& number, bool is_lower) {
  if (!number) return {};
  if (is_integer(x.dtype()) && byte_size(x.dtype()) < 8) {
    const double count = std::exp2(8 * byte_size(x.dtype()));
    const double least = is_signed(x.dtype()) ? -count / 2 : 0;
    const double given = number->toDouble();
    const double nearest = std::clamp(given, least, least + count - 1);
    TORCH_CHECK(is_lower ? given <= nearest : given >= nearest, "the ",
                is_lower ? "lower" : "upper", " bound ", *number, " leaves no value of dtype ",
                tensor::to_scalar_type(x.dtype()));
    return tensor::scalar(nearest, x.dtype());
  }
  return tensor::checked_scalar(*number, x.dtype());
}

Value clamp_by_numbers(const Value& x, const optional<Scalar>& low, const optional<Scalar>& high) {
  return clamp(x, bound_of(x, low, true), bound_of(x, high, false));
}

struct FloorDivideMeta : RoundedDivMeta {
  void meta(const Tensor& self, const Tensor& other) { RoundedDivMeta::meta(self, other, "floor"); }
};

Value round_to(const Value& x, int64_t decimals) {
  const Value scale = constant_like(x, std::pow(10.0, std::abs(decimals)));
  return decimals < 0 ? round(x / scale) * scale : round(x * scale) / scale;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  using namespace at::meta;
  using V = const Value&;
  const auto larger = [](V a, V b) { return max(a, b); };
  const auto smaller = [](V a, V b) { return min(a, b); };

  pointwise<structured_add_Tensor>(m, "add.Tensor", kComplex | kReals | kRoundScalars, add);
  pointwise<structured_sub_Tensor>(m, "sub.Tensor", kComplex | kNumbers | kRoundScalars, sub);
  pointwise<structured_sub_Tensor>(m, "rsub.Tensor", kComplex | kNumbers | kRoundScalars,
                                   [](V a, V b, const Alpha& alpha) { return sub(b, a, alpha); });
  pointwise<structured_mul_Tensor>(m, "mul.Tensor", kComplex | kReals | kSingleFactor,
                                   [](V a, V b) { return a * b; });
  pointwise<structured_div_Tensor>(m, "div.Tensor", kComplex | kFloats | kSingleFactor,
                                   [](V a, V b) { return a / b; });
  pointwise<RoundedDivMeta>(m, "div.Tensor_mode", kNumbers, rounded_div);
  pointwise<RemainderMeta<structured_remainder_Tensor>>(m, "remainder.Tensor",
                                                        kNumbers | kRoundScalars, remainder);
  pointwise<structured_addcmul>(m, "addcmul", kNumbers, addcmul);
  pointwise<structured_addcdiv>(m, "addcdiv", kFloats, addcdiv);
  pointwise<structured_lerp_Scalar>(m, "lerp.Scalar", kFloats, lerp);
  pointwise<structured_lerp_Tensor>(m, "lerp.Tensor", kFloats, lerp);
  pointwise<structured_pow_Tensor_Scalar>(m, "pow.Tensor_Scalar", kNumbers, power);
  pointwise<structured_pow_Tensor_Tensor>(m, "pow.Tensor_Tensor", kNumbers | kRoundScalars, raised);
  pointwise<ScalarBaseMeta>(m, "pow.Scalar", kNumbers | kRoundScalars | kCastScalars, raised);

  pointwise<structured_maximum>(m, "maximum", kReals, larger);
  pointwise<structured_minimum>(m, "minimum", kReals, smaller);
  pointwise<structured_clamp>(m, "clamp", kNumbers, clamp_by_numbers);
  pointwise<structured_clamp_Tensor>(m, "clamp.Tensor", kNumbers, clamp);
  pointwise<structured_clamp_min>(
      m, "clamp_min", kReals, [](V x, const Scalar& low) { return clamp_by_numbers(x, low, {}); });
  pointwise<structured_clamp_min_Tensor>(m, "clamp_min.Tensor", kReals, larger);
  pointwise<structured_clamp_max>(m, "clamp_max", kReals, [](V x, const Scalar& high) {
    return clamp_by_numbers(x, {}, high);
  });
  pointwise<structured_clamp_max_Tensor>(m, "clamp_max.Tensor", kReals, smaller);

  pointwise<structured_neg>(m, "neg", kComplex | kNumbers, [](V x) { return -x; });
  pointwise<structured_sign>(m, "sign", kReals, sign);
  pointwise<structured_sgn>(m, "sgn", kComplex | kReals, direction);
  pointwise<structured_floor>(m, "floor", kNumbers, unless_whole(graph::floor));
  pointwise<structured_ceil>(m, "ceil", kNumbers, unless_whole(graph::ceil));
  pointwise<structured_round>(m, "round", kNumbers, unless_whole(graph::round));
  pointwise<structured_trunc>(m, "trunc", kNumbers, unless_whole(trunc));
  pointwise<structured_reciprocal>(m, "reciprocal", kFloats, [](V x) { return 1 / x; });
  pointwise<structured_round_decimals>(m, "round.decimals", kFloats, round_to);
  pointwise<structured_frac>(m, "frac", kFloats, [](V x) { return x - trunc(x); });
  pointwise<FloorDivideMeta>(m, "floor_divide", kNumbers,
                             [](V a, V b) { return rounded_div(a, b, "floor"); });
  pointwise<RemainderMeta<structured_fmod_Tensor>>(m, "fmod.Tensor", kNumbers | kRoundScalars,
                                                   [](V a, V b) { return a % safe_divisor(b); });
  pointwise<structured_fmax>(m, "fmax", kReals,
                             [](V a, V b) { return select(is_nan(a) | (b > a), b, a); });
  pointwise<structured_fmin>(m, "fmin", kReals,
                             [](V a, V b) { return select(is_nan(a) | (b < a), b, a); });
  pointwise<structured_copysign_Tensor>(m, "copysign.Tensor", kFloats, copysign);
  pointwise<structured_signbit>(m, "signbit", kReals,
                                [](V x) { return is_float(x.dtype()) ? is_negative(x) : x < 0; });
  pointwise<structured_heaviside>(m, "heaviside", kReals, [](V x, V at_zero) {
    return select(x == 0, at_zero, convert(x > 0, x.dtype()));
  });
}

}  // namespace lockstep::ops
