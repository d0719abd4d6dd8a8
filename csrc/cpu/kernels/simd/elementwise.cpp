// The primitives that have one right answer. Where C++ leaves a result undefined, it is XLA's.

#include <cmath>
#include <limits>

#include "cpu/kernels/simd/halves.h"
#include "cpu/kernels/simd/loops.h"
#include "cpu/kernels/simd/numbers.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

using graph::DType;
using graph::Primitive;

template <class Out, class In, class Function>
void apply(void* out, const void* a, const void* b, const void* /*c*/, int64_t count) {
  auto* const results = static_cast<Out*>(out);
  const auto* const x = static_cast<const In*>(a);
  const auto* const y = static_cast<const In*>(b);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    if constexpr (std::is_invocable_v<Function, Wide<In>>) {
      results[i] = narrowed<Out>(static_cast<Wide<Out>>(Function()(widened(x[i]))));
    } else {
      results[i] = narrowed<Out>(static_cast<Wide<Out>>(Function()(widened(x[i]), widened(y[i]))));
    }
  }
}

template <class In, class Out = In, class Function>
Loop loop_of(Function /*function*/) {
  return apply<Out, In, Function>;
}

template <class T>
void choose(void* out, const void* a, const void* b, const void* c, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const T if_true = static_cast<const T*>(b)[i];
    const T if_false = static_cast<const T*>(c)[i];
    static_cast<T*>(out)[i] = static_cast<const uint8_t*>(a)[i] != 0 ? if_true : if_false;
  }
}

template <class To>
struct Cast {
  template <class From>
  To operator()(From x) const {
    if constexpr (Complex<To> && !Complex<From>) {
      return To(static_cast<typename To::value_type>(x));
    } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
      constexpr To kLeast = std::numeric_limits<To>::min();
      constexpr To kMost = std::numeric_limits<To>::max();
      const bool is_high = x >= static_cast<From>(kMost);
      const bool is_low = x <= static_cast<From>(kLeast);
      const To within = static_cast<To>((is_high | is_low | (x != x)) ? 0 : x);
      return is_high ? kMost : is_low ? kLeast : within;
    } else {
      return static_cast<To>(x);
    }
  }
};

#if LOCKSTEP_LANES > 4
template <class Out, class In, class Vectors, auto convert>
void convert_vectors(void* out, const void* a, const void* /*b*/, const void* /*c*/,
                     int64_t count) {
  along(count, [=](auto part) {
    Vectors given{};
    std::memcpy(&given, static_cast<const In*>(a) + part.offset, part.count * sizeof(In));
    const auto converted = convert(given);
    std::memcpy(static_cast<Out*>(out) + part.offset, &converted, part.count * sizeof(Out));
  });
}
#endif

template <class From>
Loop conversion(DType result) {
#if LOCKSTEP_LANES > 4
  if (std::is_same_v<From, Half> && result == DType::kF32)
    return convert_vectors<float, Half, Halves, from_halves>;
  if (std::is_same_v<From, float> && result == DType::kF16)
    return convert_vectors<Half, float, Vector, nearest_halves>;
#endif
  return with_type(result, []<class To>(To) -> Loop {
    // graph::convert takes the real part first, and sends floats to short integers by way of i32.
    if constexpr ((Complex<From> && !Complex<To>) ||
                  (!std::is_integral_v<From> && std::is_integral_v<To> && sizeof(To) < 4)) {
      return nullptr;
    } else if constexpr (std::is_integral_v<From> && std::is_integral_v<To>) {
      return loop_of<From, std::make_unsigned_t<To>>(Cast<std::make_unsigned_t<To>>());
    } else {
      return loop_of<From, To>(Cast<Wide<To>>());
    }
  });
}

// Those that are the same for all kinds of number, and ignore an integer's sign.
template <class T>
Loop on_ring(Primitive primitive) {
  using W = Wide<T>;
  switch (primitive) {
    case Primitive::kAdd: return loop_of<T>(Add());
    case Primitive::kMultiply: return loop_of<T>(Multiply());
    case Primitive::kSubtract:
      return loop_of<T>([](W a, W b) { return wrapping(a) - wrapping(b); });
    case Primitive::kNegate: return loop_of<T>([](W a) { return -wrapping(a); });
    default: return nullptr;
  }
}

template <class T>
Loop on_bits(Primitive primitive) {
  switch (primitive) {
    case Primitive::kAnd: return loop_of<T>([](T a, T b) { return a & b; });
    case Primitive::kOr: return loop_of<T>([](T a, T b) { return a | b; });
    case Primitive::kXor: return loop_of<T>([](T a, T b) { return a ^ b; });
    case Primitive::kNot: return loop_of<T>([](T a) { return ~a; });
    case Primitive::kShiftRight:
      return loop_of<T>([](T a, T b) {
        constexpr T kBits = 8 * sizeof(T);
        const T shifted = a >> (b % kBits);
        return b < kBits ? shifted : T();
      });
    default: return on_ring<T>(primitive);
  }
}

template <class T>
T integer_power(T base, T exponent) {
  if constexpr (std::is_signed_v<T>) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
  }
  T power = 1;
  for (auto rest = wrapping(exponent); rest != 0; rest /= 2, base = Multiply()(base, base)) {
    if (rest % 2 != 0) power = Multiply()(power, base);
  }
  return power;
}

template <class T>
Loop on_integers(Primitive primitive) {
  static constexpr T kAllBits = static_cast<T>(-1);
  switch (primitive) {
    case Primitive::kMax: return loop_of<T>(Max());
    case Primitive::kMin: return loop_of<T>(Min());
    case Primitive::kAbs: return loop_of<T>([](T a) { return a > 0 ? wrapping(a) : -wrapping(a); });
    case Primitive::kPower: return loop_of<T>([](T a, T b) { return integer_power(a, b); });
    // Dividing the least number by -1 would trap, as dividing by 0 would.
    case Primitive::kDivide:
      return loop_of<T>([](T a, T b) -> T {
        if (std::is_signed_v<T> && b == kAllBits) return -wrapping(a);
        return b == 0 ? kAllBits : a / b;
      });
    case Primitive::kRemainder:
      return loop_of<T>([](T a, T b) -> T {
        if (std::is_signed_v<T> && b == kAllBits) return 0;
        return b == 0 ? a : a % b;
      });
    default: return on_bits<std::make_unsigned_t<T>>(primitive);
  }
}

// While a quotient has at most 28 bits, double holds its product with the divisor exactly, and
// cannot round it up to the next whole number. std::fmod takes twenty times as long.
void remainders(void* out, const void* a, const void* b, const void* c, int64_t count) {
  const auto* const x = static_cast<const float*>(a);
  const auto* const y = static_cast<const float*>(b);
  int64_t easy = 0;
  for (int64_t i = 0; i < count; ++i) {
    const bool is_short = std::abs(x[i]) < 0x1p28F * std::abs(y[i]);
    const bool is_finite = std::isfinite(y[i]);
    easy += (is_short & is_finite) ? 1 : 0;
  }
  const Loop quick = loop_of<float>(
      [](double a, double b) { return std::copysign(a - (std::trunc(a / b) * b), a); });
  const Loop slow = loop_of<float>([](float a, float b) { return std::fmod(a, b); });
  (easy == count ? quick : slow)(out, a, b, c, count);
}

template <class T>
Loop on_floats(Primitive primitive) {
  using W = Wide<T>;
  switch (primitive) {
    case Primitive::kMax: return loop_of<T>(Max());
    case Primitive::kMin: return loop_of<T>(Min());
    case Primitive::kAbs: return loop_of<T>([](W a) { return std::abs(a); });
    case Primitive::kDivide: return loop_of<T>([](W a, W b) { return a / b; });
    case Primitive::kFloor: return loop_of<T>([](W a) { return std::floor(a); });
    case Primitive::kCeil: return loop_of<T>([](W a) { return std::ceil(a); });
    case Primitive::kRound: return loop_of<T>([](W a) { return std::nearbyint(a); });
    case Primitive::kSqrt: return loop_of<T>([](W a) { return std::sqrt(a); });
    case Primitive::kRsqrt: return loop_of<T>([](W a) { return 1 / std::sqrt(a); });
    case Primitive::kRemainder:
      if (std::is_same_v<T, float>) return remainders;
      return loop_of<T>([](W a, W b) { return std::fmod(a, b); });
    case Primitive::kComplex:
      return loop_of<T, std::complex<W>>([](W a, W b) { return std::complex<W>(a, b); });
    default: return on_ring<T>(primitive);
  }
}

// Double holds a product of floats exactly, so these need no care against overflow, and their bits
// are the same whether or not a product is fused into its sum.
void complex_products(void* out, const void* a, const void* b, const void* /*c*/, int64_t count) {
  auto* const results = static_cast<float*>(out);
  const auto* const x = static_cast<const float*>(a);
  const auto* const y = static_cast<const float*>(b);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const double real = x[2 * i];
    const double imaginary = x[(2 * i) + 1];
    const auto of_real = static_cast<float>((real * y[2 * i]) - (imaginary * y[(2 * i) + 1]));
    results[(2 * i) + 1] = static_cast<float>((real * y[(2 * i) + 1]) + (imaginary * y[2 * i]));
    results[2 * i] = of_real;
  }
}

void magnitudes(void* out, const void* a, const void* /*b*/, const void* /*c*/, int64_t count) {
  const auto* const x = static_cast<const float*>(a);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const double real = x[2 * i];
    const double imaginary = x[(2 * i) + 1];
    const double size = std::sqrt((real * real) + (imaginary * imaginary));
    // Even beside a NaN.
    const bool is_infinite = std::isinf(real) || std::isinf(imaginary);
    static_cast<float*>(out)[i] = is_infinite ? INFINITY : static_cast<float>(size);
  }
}

template <class T>
Loop on_complex(Primitive primitive) {
  using Part = typename T::value_type;
  if (std::is_same_v<Part, float> && primitive == Primitive::kMultiply) return complex_products;
  if (std::is_same_v<Part, float> && primitive == Primitive::kAbs) return magnitudes;
  if (primitive == Primitive::kReal) return loop_of<T, Part>([](T a) { return a.real(); });
  if (primitive == Primitive::kImag) return loop_of<T, Part>([](T a) { return a.imag(); });
  return on_ring<T>(primitive);
}

}  // namespace

Loop elementwise_loop(Primitive primitive, DType operand, DType result) {
  if (primitive == Primitive::kSelect)
    return with_size(byte_size(result), []<class T>(T) -> Loop { return choose<T>; });
  if (primitive == Primitive::kNot && operand == DType::kBool)
    return loop_of<uint8_t>([](uint8_t a) { return a ^ 1; });
  if (operand == DType::kF32) {
    if (const Loop loop = transcendental_loop(primitive)) return loop;
  }
  return with_type(operand, [&]<class T>(T) {
    if (primitive == Primitive::kConvert) return conversion<T>(result);
    if constexpr (std::is_integral_v<T>) {
      return on_integers<T>(primitive);
    } else if constexpr (Complex<T>) {
      return on_complex<T>(primitive);
    } else {
      return on_floats<T>(primitive);
    }
  });
}

void round_to_bfloat16(void* out, const void* a, const void* b, const void* c, int64_t count) {
  constexpr auto kRound = [](float x) { return std::bit_cast<float>(bfloat16_bits(x)); };
  apply<float, float, decltype(kRound)>(out, a, b, c, count);
}

Loop compare_loop(graph::Direction direction, DType operand) {
  return with_type(operand, [&]<class T>(T) -> Loop {
    using enum graph::Direction;
    if constexpr (!Complex<T>) {
      if (direction == kLess) return loop_of<T, uint8_t>(std::less<>());
      if (direction == kLessOrEqual) return loop_of<T, uint8_t>(std::less_equal<>());
      if (direction == kGreater) return loop_of<T, uint8_t>(std::greater<>());
      if (direction == kGreaterOrEqual) return loop_of<T, uint8_t>(std::greater_equal<>());
    }
    if (direction == kEqual) return loop_of<T, uint8_t>(std::equal_to<>());
    return direction == kNotEqual ? loop_of<T, uint8_t>(std::not_equal_to<>()) : nullptr;
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
