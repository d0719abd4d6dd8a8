// Registers an elementwise op.
//
//   Value silu(const Value& x) { return x * sigmoid(x); }
//   pointwise<at::meta::structured_silu>(library, "silu", kFloats, silu);
//
// Each Value parameter, whether the op takes a tensor or a number there, arrives promoted to the
// common dtype, widened to f32 if that is a 16-bit float, and broadcast unless its rank is 0.
#pragma once

#include "ops/lowering.h"

namespace lockstep::ops {

// Which common dtypes a function handles, and how it takes numbers. Other dtypes fall back.
enum Domain : uint8_t {
  kFloats = 1,
  kIntegers = 2,
  kBools = 4,
  kComplex = 16,
  kNumbers = kFloats | kIntegers,
  kReals = kNumbers | kBools,
  // Eager rounds an operand of rank 0 to the common dtype for some ops, and not for others.
  kRoundScalars = 8,
  // A Scalar argument that does not fit is an error, but for some ops eager lets it wrap around.
  kCastScalars = 32,
  // Eager takes a second operand of one element as it takes one of rank 0.
  kSingleFactor = 64,
};

// A boolean operand that takes no part in promotion.
struct Mask {
  Value value;
};

// A Scalar argument that multiplies an operand, and records nothing if it is the default of 1.
struct Alpha {
  Value times(const Value& x) const { return value ? x * value : x; }

  Value value;
};

// Meta classes for the elementwise ops that ATen has none for.
struct UnaryMeta : at::TensorIteratorBase {
  void meta(const Tensor& self) { build_borrowing_unary_op(maybe_get_output(), self); }
};

struct BinaryMeta : at::TensorIteratorBase {
  void meta(const Tensor& self, const Tensor& other) {
    build_borrowing_binary_op(maybe_get_output(), self, other);
  }
};

namespace detail {

class Operands {
 public:
  Operands(at::ScalarType common, int domain, Arguments arguments, const Outputs& outputs);

  Value value(const c10::IValue& argument) const;
  Mask mask(const c10::IValue& argument) const;
  Alpha alpha(const c10::IValue& argument) const;
  Value finish(const Value& result) const;

 private:
  Value spread(const Value& operand) const;

  DType common_;
  bool round_scalars_;
  bool cast_scalars_;
  const c10::IValue* factor_;
  at::IntArrayRef sizes_;
};

}  // namespace detail

template <class Meta, class Function>
void pointwise(torch::Library& library, const char* name, int domain, Function function) {
  register_forms(library, name, [function, domain](Arguments arguments, Outputs& outputs) {
    const detail::Checked<Meta> checked(arguments, outputs);
    const detail::Operands operands(checked.common_dtype(), domain, arguments, outputs);
    const auto operand = [&]<class T>(size_t index) -> decltype(auto) {
      if constexpr (std::is_same_v<T, Value>) {
        return operands.value(arguments[index]);
      } else if constexpr (std::is_same_v<T, Mask>) {
        return operands.mask(arguments[index]);
      } else if constexpr (std::is_same_v<T, Alpha>) {
        return operands.alpha(arguments[index]);
      } else {
        return detail::unbox<T>(arguments[index]);
      }
    };
    outputs.put(0, operands.finish(detail::call_with<Function>(function, operand)));
  });
}

}  // namespace lockstep::ops
