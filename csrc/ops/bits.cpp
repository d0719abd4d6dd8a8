// Shifts, and the other ops that work on the bits of numbers.

#include <ATen/ops/bitwise_left_shift_meta.h>
#include <ATen/ops/bitwise_right_shift_meta.h>
#include <ATen/ops/gcd_meta.h>
#include <ATen/ops/lcm_meta.h>

#include "ops/pointwise.h"

namespace lockstep::ops {
namespace {

double bits_of(const Value& x) { return 8 * static_cast<double>(byte_size(x.dtype())); }

Value as_unsigned(const Value& x) {
  constexpr int kOffset = static_cast<int>(DType::kU8) - static_cast<int>(DType::kI8);
  return is_signed(x.dtype()) ? convert(x, DType(static_cast<int>(x.dtype()) + kOffset)) : x;
}

// In both, a count that is negative or too large shifts every bit out, as it does in eager.
Value shift_left(const Value& x, const Value& given_count) {
  const Value count = as_unsigned(given_count);
  const Value ones = ~constant_like(count, 0);
  const Value factor = (ones ^ (ones >> 1)) >> ((bits_of(x) - 1) - count);
  return convert(as_unsigned(x) * factor, x.dtype());
}

Value shift_right(const Value& x, const Value& count) {
  const Value sign = select(x < 0, ~constant_like(x, 0), 0);
  return convert(as_unsigned(x ^ sign) >> as_unsigned(count), x.dtype()) ^ sign;
}

// Euclid's needs at most 1.45 steps for each bit.
Value gcd(const Value& first, const Value& second) {
  Value a = abs(first);
  Value b = abs(second);
  for (int step = 0; step < (1.45 * bits_of(a)) + 1; ++step) {
    const Value is_done = b == 0;
    const Value rest = a % select(is_done, 1, b);
    a = select(is_done, a, b);
    b = rest;
  }
  return a;
}

Value lcm(const Value& a, const Value& b) {
  const Value common = gcd(a, b);
  return abs(a / select(common == 0, 1, common) * b);
}

// Python's operators are ops of their own, which only call the named ones.
void forward_operator(torch::Library& library, const std::string& stem, const std::string& named) {
  for (const auto& [from, to] : {std::pair{"__" + stem, named}, {"__i" + stem, named + "_"}}) {
    for (const auto& [overload, of_named] :
         {std::pair{"Tensor", "Tensor"}, {"Scalar", "Tensor_Scalar"}}) {
      struct Forward : c10::OperatorKernel {
        explicit Forward(c10::OperatorHandle target) : target(std::move(target)) {}
        void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/,
                        torch::jit::Stack* stack) const {
          target.callBoxed(stack);
        }
        c10::OperatorHandle target;
      };
      const auto target =
          c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + to).c_str(), of_named);
      library.impl((from + "__." + overload).c_str(),
                   torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Forward>(target)));
    }
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  using namespace at::meta;
  pointwise<structured_bitwise_left_shift_Tensor>(m, "bitwise_left_shift.Tensor", kIntegers,
                                                  shift_left);
  pointwise<structured_bitwise_right_shift_Tensor>(m, "bitwise_right_shift.Tensor", kIntegers,
                                                   shift_right);
  forward_operator(m, "lshift", "bitwise_left_shift");
  forward_operator(m, "rshift", "bitwise_right_shift");
  pointwise<structured_gcd>(m, "gcd", kIntegers, gcd);
  pointwise<structured_lcm>(m, "lcm", kIntegers, lcm);
}

}  // namespace lockstep::ops
