// The elementary and special functions.

#include <ATen/ops/acos_meta.h>
#include <ATen/ops/acosh_meta.h>
#include <ATen/ops/asin_meta.h>
#include <ATen/ops/asinh_meta.h>
#include <ATen/ops/atan2_meta.h>
#include <ATen/ops/atan_meta.h>
#include <ATen/ops/atanh_meta.h>
#include <ATen/ops/cos_meta.h>
#include <ATen/ops/cosh_meta.h>
#include <ATen/ops/digamma_meta.h>
#include <ATen/ops/erf_meta.h>
#include <ATen/ops/erfc_meta.h>
#include <ATen/ops/erfinv_meta.h>
#include <ATen/ops/exp2_meta.h>
#include <ATen/ops/exp_meta.h>
#include <ATen/ops/expm1_meta.h>
#include <ATen/ops/hypot_meta.h>
#include <ATen/ops/lgamma_meta.h>
#include <ATen/ops/log10_meta.h>
#include <ATen/ops/log1p_meta.h>
#include <ATen/ops/log2_meta.h>
#include <ATen/ops/log_meta.h>
#include <ATen/ops/logaddexp2_meta.h>
#include <ATen/ops/logaddexp_meta.h>
#include <ATen/ops/logit_backward_meta.h>
#include <ATen/ops/polygamma_meta.h>
#include <ATen/ops/rsqrt_meta.h>
#include <ATen/ops/sin_meta.h>
#include <ATen/ops/sinc_meta.h>
#include <ATen/ops/sinh_meta.h>
#include <ATen/ops/special_entr_meta.h>
#include <ATen/ops/special_i1_meta.h>
#include <ATen/ops/special_i1e_meta.h>
#include <ATen/ops/special_spherical_bessel_j0_meta.h>
#include <ATen/ops/special_xlog1py_meta.h>
#include <ATen/ops/special_zeta_meta.h>
#include <ATen/ops/sqrt_meta.h>
#include <ATen/ops/tan_meta.h>
#include <ATen/ops/tanh_meta.h>
#include <ATen/ops/xlogy_meta.h>

#include <numbers>

#include "ops/hooks.h"
#include "ops/pointwise.h"

namespace lockstep::ops {
namespace {

using graph::Primitive;
using std::numbers::ln2;
using std::numbers::pi;

auto primitive(Primitive which) {
  return [which](const Value& x) { return elementwise(which, {x}); };
}

Value hypot(const Value& a, const Value& b) { return abs(complex(a, b)); }

// Exact at the powers of the base, since callers often take the floor.
Value log_in_base(const Value& x, double base, const char* op) {
  const Values found = hooks::in_fewer_passes({op, "out"}, x, {}, std::array{x.shape()});
  if (!found.empty()) return found.front();
  const Value estimate = log(x) / std::log(base);
  const Value nearest = round(estimate);
  return select(pow(constant_like(x, base), nearest) == x, nearest, estimate);
}

Value power_of_two(const Value& x) {
  const Values found = hooks::in_fewer_passes({"aten::exp2", "out"}, x, {}, std::array{x.shape()});
  return found.empty() ? pow(constant_like(x, 2), x) : found.front();
}

Value sin_over(const Value& x) { return select(x == 0, 1, sin(x) / x); }

// `size` is the logarithm of the base.
Value add_in_logarithms(const Value& a, const Value& b, double size) {
  const Value is_same_infinity = (a == b) & (abs(a) == highest(a.dtype()));
  return select(is_same_infinity, a, max(a, b) + log1p(exp(-size * abs(a - b))) / size);
}

// A factor of 0 cancels an infinite logarithm, but not the NaN of a NaN.
Value times_logarithm(const Value& factor, const Value& y, const Value& logarithm) {
  return select((factor == 0) & ~is_nan(y), 0, factor * logarithm);
}

Value digamma(const Value& x) { return select(x == 0, -1 / x, primitive(Primitive::kDigamma)(x)); }

// XLA's zeta function holds for q > 0. For other q and a whole s, the sum over all integers has
// period 1, and the terms that it has too many make a zeta function again.
Value zeta(const Value& given_s, const Value& given_q) {
  const Value s = convert(given_s, DType::kF64);
  const Value q = convert(given_q, DType::kF64);
  const auto positive = [&](const Value& at) {
    return graph::elementwise(Primitive::kZeta, {s, at});
  };
  const Value part = q - floor(q);
  const Value reflected =
      positive(part) + pow(constant_like(s, -1), s) * (positive(1 - part) - positive(1 - q));
  const Value infinity = highest(DType::kF64);
  const Value result = select(q > 0, positive(q), select(part == 0, infinity, reflected));
  return convert(select(s == 1, infinity, select(s < 1, NAN, result)), given_q.dtype());
}

// For x of a half or more. The first terms of its sum are added one by one, and the rest follow
// from the asymptotic series, whose factors are Bernoulli's numbers.
Value trigamma(const Value& x) {
  constexpr int kFirstTerms = 10;
  const Value step = 1 / (x + kFirstTerms);
  Value series = constant_like(x, -691.0 / 2730);
  for (const double factor : {5.0 / 66, -1.0 / 30, 1.0 / 42, -1.0 / 30, 1.0 / 6})
    series = (series * square(step)) + factor;
  Value total = step * (1 + (step * (0.5 + (step * series))));
  for (int term = kFirstTerms - 1; term >= 0; --term) total = total + square(1 / (x + term));
  return total;
}

Value polygamma(int64_t order, const Value& x) {
  if (order == 0) return digamma(x);
  const auto n = static_cast<double>(order);
  if (order == 1) {
    const Value mirrored = trigamma(select(x < 0.5, 1 - x, x));
    // At a pole, eager's first derivative is whatever the rounded sine makes it.
    return select(x < 0.5, square(pi / sin(pi * x)) - mirrored, mirrored);
  }
  return (order % 2 == 0 ? -1 : 1) * std::tgamma(n + 1) * zeta(constant_like(x, n + 1), x);
}

Value logit(const Value& given, optional<double> margin) {
  Value x = given;
  if (margin && *margin >= 0) {
    const Value low = tensor::scalar(*margin, x.dtype());
    x = select(x < low, low, select(x > 1 - low, 1 - low, x));
  }
  return log(x / (1 - x));
}

Value logit_backward(const Value& grad, const Value& x, optional<double> margin) {
  const Value slope = grad / (x * (1 - x));
  if (!margin) return select((x < 0) | (x > 1), NAN, slope);
  const Value low = tensor::scalar(*margin, x.dtype());
  return select((x < low) | (x > 1 - low), 0, slope);
}

struct FloatMeta : at::TensorIteratorBase {
  void meta(const Tensor& self) { build_borrowing_unary_float_op(maybe_get_output(), self); }
};

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  using namespace at::meta;
  using V = const Value&;

  pointwise<structured_sqrt>(m, "sqrt", kFloats, graph::sqrt);
  pointwise<structured_rsqrt>(m, "rsqrt", kFloats, graph::rsqrt);
  pointwise<structured_exp>(m, "exp", kFloats | kComplex, graph::exp);
  pointwise<structured_expm1>(m, "expm1", kFloats, graph::expm1);
  pointwise<structured_log>(m, "log", kFloats, graph::log);
  pointwise<structured_log1p>(m, "log1p", kFloats, graph::log1p);
  pointwise<structured_sin>(m, "sin", kFloats, graph::sin);
  pointwise<structured_cos>(m, "cos", kFloats, graph::cos);
  pointwise<structured_tanh>(m, "tanh", kFloats, graph::tanh);
  pointwise<structured_erf>(m, "erf", kFloats, graph::erf);
  pointwise<structured_acos>(m, "acos", kFloats, primitive(Primitive::kAcos));
  pointwise<structured_acosh>(m, "acosh", kFloats, primitive(Primitive::kAcosh));
  pointwise<structured_asin>(m, "asin", kFloats, primitive(Primitive::kAsin));
  pointwise<structured_asinh>(m, "asinh", kFloats, primitive(Primitive::kAsinh));
  pointwise<structured_atan>(m, "atan", kFloats, primitive(Primitive::kAtan));
  pointwise<structured_atanh>(m, "atanh", kFloats, primitive(Primitive::kAtanh));
  pointwise<structured_cosh>(m, "cosh", kFloats, primitive(Primitive::kCosh));
  pointwise<structured_sinh>(m, "sinh", kFloats, primitive(Primitive::kSinh));
  pointwise<structured_tan>(m, "tan", kFloats, primitive(Primitive::kTan));
  pointwise<structured_erfc>(m, "erfc", kFloats, primitive(Primitive::kErfc));
  pointwise<structured_erfinv>(m, "erfinv", kFloats, primitive(Primitive::kErfInv));
  pointwise<structured_lgamma>(m, "lgamma", kFloats, primitive(Primitive::kLgamma));
  pointwise<structured_special_i1e>(m, "special_i1e", kFloats, primitive(Primitive::kBesselI1e));

  pointwise<structured_atan2>(
      m, "atan2", kFloats, [](V y, V x) { return graph::elementwise(Primitive::kAtan2, {y, x}); });
  pointwise<structured_hypot>(m, "hypot", kFloats, hypot);
  pointwise<structured_exp2>(m, "exp2", kFloats, power_of_two);
  pointwise<structured_log2>(m, "log2", kFloats,
                             [](V x) { return log_in_base(x, 2, "aten::log2"); });
  pointwise<structured_log10>(m, "log10", kFloats,
                              [](V x) { return log_in_base(x, 10, "aten::log10"); });
  pointwise<structured_sinc>(m, "sinc", kFloats, [](V x) { return sin_over(pi * x); });
  pointwise<structured_special_spherical_bessel_j0>(
      m, "special_spherical_bessel_j0", kFloats,
      [](V x) { return select(abs(x) == highest(x.dtype()), 0, sin_over(x)); });
  pointwise<structured_special_i1>(m, "special_i1", kFloats, [](V x) {
    return primitive(Primitive::kBesselI1e)(x) * exp(abs(x));
  });
  pointwise<structured_digamma>(m, "digamma", kFloats, digamma);
  pointwise<structured_polygamma>(m, "polygamma", kFloats, polygamma);
  pointwise<structured_special_zeta>(m, "special_zeta", kFloats, zeta);
  pointwise<structured_logaddexp>(m, "logaddexp", kFloats,
                                  [](V a, V b) { return add_in_logarithms(a, b, 1); });
  pointwise<structured_logaddexp2>(m, "logaddexp2", kFloats,
                                   [](V a, V b) { return add_in_logarithms(a, b, ln2); });
  pointwise<structured_xlogy_Tensor>(m, "xlogy.Tensor", kFloats,
                                     [](V x, V y) { return times_logarithm(x, y, log(y)); });
  pointwise<structured_special_xlog1py>(m, "special_xlog1py", kFloats,
                                        [](V x, V y) { return times_logarithm(x, y, log1p(y)); });
  pointwise<structured_special_entr>(m, "special_entr", kFloats, [](V x) {
    return select(x < 0, lowest(x.dtype()), -times_logarithm(x, x, log(x)));
  });
  pointwise<FloatMeta>(m, "logit", kFloats, logit);
  pointwise<structured_logit_backward>(m, "logit_backward", kFloats, logit_backward);
}

}  // namespace lockstep::ops
