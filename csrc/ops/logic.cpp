// Ops that make booleans, combine them or choose by them.

#include <ATen/ExpandUtils.h>
#include <ATen/ops/bitwise_and_meta.h>
#include <ATen/ops/bitwise_not_meta.h>
#include <ATen/ops/bitwise_or_meta.h>
#include <ATen/ops/bitwise_xor_meta.h>
#include <ATen/ops/eq_meta.h>
#include <ATen/ops/ge_meta.h>
#include <ATen/ops/gt_meta.h>
#include <ATen/ops/isneginf_meta.h>
#include <ATen/ops/isposinf_meta.h>
#include <ATen/ops/le_meta.h>
#include <ATen/ops/lt_meta.h>
#include <ATen/ops/ne_meta.h>
#include <ATen/ops/result_type.h>

#include "ops/pointwise.h"

namespace lockstep::ops {
namespace {

using graph::Direction;

struct PredicateMeta : at::TensorIteratorBase {
  void meta(const Tensor& self) {
    const Tensor& out = maybe_get_output();
    require(!out.defined() || out.scalar_type() == at::kBool, kMixedDTypes);
    build_borrowing_unary_force_boolean_op(out, self);
  }
};

struct LogicalMeta : at::TensorIteratorBase {
  void meta(const Tensor& self, const Tensor& other) {
    build_borrowing_comparison_op(maybe_get_output(), self, other);
  }
};

struct NegationMeta : LogicalMeta {
  void meta(const Tensor& self) { LogicalMeta::meta(self, self); }
};

// For ops whose mask must stay out of promotion.
struct MaskedMeta : at::TensorIteratorBase {
  at::ScalarType common_dtype() const { return output_base().scalar_type(); }

  void build_masked(at::ScalarType dtype, std::initializer_list<const Tensor*> inputs) {
    const Tensor& out = maybe_get_output();
    require(!out.defined() || out.scalar_type() == dtype, kMixedDTypes);
    at::TensorIteratorConfig config;
    config.check_all_same_dtype(false)
        .check_all_same_device(false)
        .declare_static_dtype_and_device(dtype, tensor::current_device())
        .add_output(out);
    for (const Tensor* input : inputs) config.add_const_input(*input);
    build(config);
  }
};

struct WhereMeta : MaskedMeta {
  void meta(const Tensor& condition, const Tensor& self, const Tensor& other) {
    require(condition.scalar_type() == at::kBool, kDType);
    build_masked(at::result_type(self, other), {&condition, &self, &other});
  }
};

template <class Fill>
struct MaskedFillMeta : MaskedMeta {
  void meta(const Tensor& self, const Tensor& mask, const Fill& fill) {
    require(mask.scalar_type() == at::kBool && at::is_expandable_to(mask.sizes(), self.sizes()),
            kShapesOrDTypes);
    if constexpr (std::is_same_v<Fill, Tensor>) {
      require(fill.dim() == 0 && (!fill.is_complex() || self.is_complex()), kShapesOrDTypes);
    } else {
      tensor::checked_scalar(fill, tensor::dtype_of(self));
    }
    build_masked(self.scalar_type(), {&self, &mask});
  }
};

Value truth(const Value& x) { return convert(x, DType::kBool); }

// Of other dtypes the extremes are finite, and `is_nan` is false.
auto is_infinity(Value (*extreme)(DType)) {
  return [extreme](const Value& x) {
    return is_float(x.dtype()) ? x == extreme(x.dtype()) : is_nan(x);
  };
}

template <class TensorMeta, class ScalarMeta>
void comparison(torch::Library& library, const std::string& name, Direction direction) {
  const auto function = [direction](const Value& a, const Value& b) {
    return compare(direction, a, b);
  };
  const bool is_ordering = direction != Direction::kEqual && direction != Direction::kNotEqual;
  const int domain = is_ordering ? kReals : kReals | kComplex;
  pointwise<TensorMeta>(library, (name + ".Tensor").c_str(), domain | kRoundScalars, function);
  pointwise<ScalarMeta>(library, (name + ".Scalar").c_str(), domain | kRoundScalars | kCastScalars,
                        function);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  using namespace at::meta;
  using V = const Value&;

  comparison<structured_eq_Tensor, structured_eq_Scalar>(m, "eq", Direction::kEqual);
  comparison<structured_ne_Tensor, structured_ne_Scalar>(m, "ne", Direction::kNotEqual);
  comparison<structured_lt_Tensor, structured_lt_Scalar>(m, "lt", Direction::kLess);
  comparison<structured_le_Tensor, structured_le_Scalar>(m, "le", Direction::kLessOrEqual);
  comparison<structured_gt_Tensor, structured_gt_Scalar>(m, "gt", Direction::kGreater);
  comparison<structured_ge_Tensor, structured_ge_Scalar>(m, "ge", Direction::kGreaterOrEqual);

  pointwise<PredicateMeta>(m, "isnan", kReals, graph::is_nan);
  pointwise<structured_isneginf>(m, "isneginf", kReals, is_infinity(graph::lowest));
  pointwise<structured_isposinf>(m, "isposinf", kReals, is_infinity(graph::highest));

  constexpr int kBits = kIntegers | kBools;
  pointwise<structured_bitwise_not>(m, "bitwise_not", kBits, [](V x) { return ~x; });
  pointwise<structured_bitwise_and_Tensor>(m, "bitwise_and.Tensor", kBits,
                                           [](V a, V b) { return a & b; });
  pointwise<structured_bitwise_or_Tensor>(m, "bitwise_or.Tensor", kBits,
                                          [](V a, V b) { return a | b; });
  pointwise<structured_bitwise_xor_Tensor>(m, "bitwise_xor.Tensor", kBits,
                                           [](V a, V b) { return a ^ b; });

  pointwise<NegationMeta>(m, "logical_not", kReals, [](V x) { return ~truth(x); });
  pointwise<LogicalMeta>(m, "logical_and", kReals, [](V a, V b) { return truth(a) & truth(b); });
  pointwise<LogicalMeta>(m, "logical_or", kReals, [](V a, V b) { return truth(a) | truth(b); });
  pointwise<LogicalMeta>(m, "logical_xor", kReals, [](V a, V b) { return truth(a) ^ truth(b); });

  const auto fill = [](V x, const Mask& mask, V value) { return select(mask.value, value, x); };
  pointwise<MaskedFillMeta<Scalar>>(m, "masked_fill_.Scalar", kReals | kComplex, fill);
  pointwise<MaskedFillMeta<Tensor>>(m, "masked_fill_.Tensor", kReals | kComplex, fill);
  pointwise<WhereMeta>(m, "where.self", kReals | kComplex,
                       [](const Mask& mask, V a, V b) { return select(mask.value, a, b); });
}

}  // namespace lockstep::ops
