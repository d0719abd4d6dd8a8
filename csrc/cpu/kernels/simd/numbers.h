// The C++ type of each dtype, and the arithmetic that elementwise loops and reductions share.
#pragma once

#include <bit>
#include <complex>
#include <cstdint>
#include <type_traits>

#include "graph/shape.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

template <class T>
concept Complex = std::is_same_v<T, std::complex<float>> || std::is_same_v<T, std::complex<double>>;

// NOLINTBEGIN(bugprone-branch-clone): the branches differ in their types.

// Calls `visit` with a value of the dtype's type. A boolean is a byte that holds 0 or 1.
template <class Visit>
auto with_type(graph::DType dtype, const Visit& visit) {
  using enum graph::DType;
  switch (dtype) {
    case kI8: return visit(int8_t());
    case kI16: return visit(int16_t());
    case kI32: return visit(int32_t());
    case kI64: return visit(int64_t());
    case kU16: return visit(uint16_t());
    case kU32: return visit(uint32_t());
    case kU64: return visit(uint64_t());
    case kF16: return visit(Half());
    case kBF16: return visit(BFloat16());
    case kF32: return visit(float());
    case kF64: return visit(double());
    case kC64: return visit(std::complex<float>());
    case kC128: return visit(std::complex<double>());
    default: return visit(uint8_t());
  }
}

// The same with any type of that size, for loops that only move elements.
template <class Visit>
auto with_size(int64_t bytes, const Visit& visit) {
  switch (bytes) {
    case 1: return visit(uint8_t());
    case 2: return visit(uint16_t());
    case 4: return visit(uint32_t());
    case 8: return visit(uint64_t());
    default: return visit(std::complex<double>());
  }
}

// NOLINTEND(bugprone-branch-clone)

// The 16-bit floats become floats, and back by `narrowed`. Neither branches, so both vectorise.
template <class T>
[[gnu::always_inline]] inline auto widened(T x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return std::bit_cast<float>(static_cast<uint32_t>(x) << 16);
  } else if constexpr (std::is_same_v<T, Half>) {
    const auto bits = static_cast<uint32_t>(x);
    const uint32_t size = bits & 0x7fff;
    const uint32_t normal = (size << 13) + ((size >= 0x7c00 ? 255U - 31 : 127U - 15) << 23);
    const float tiny = static_cast<float>(static_cast<int32_t>(size)) * 0x1p-24F;
    return std::bit_cast<float>((size < 0x400 ? std::bit_cast<uint32_t>(tiny) : normal) |
                                ((bits & 0x8000) << 16));
  } else {
    return x;
  }
}

template <class T>
using Wide = decltype(widened(T()));

// Those of the nearest bf16, as the upper half. Both types may be vectors.
template <class Bits = uint32_t, class Float>
[[gnu::always_inline]] inline Bits bfloat16_bits(Float x) {
  const auto bits = std::bit_cast<Bits>(x);
  return x != x ? 0x7fc00000 : (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000;
}

// Rounds to the nearest, and ties to even.
template <class T>
[[gnu::always_inline]] inline T narrowed(Wide<T> x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return static_cast<T>(bfloat16_bits(x) >> 16);
  } else if constexpr (std::is_same_v<T, Half>) {
    const auto bits = std::bit_cast<uint32_t>(x);
    const uint32_t size = bits & 0x7fffffff;
    const uint32_t normal = (size - ((127U - 15) << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
    // Floats near a half are 2**-24 apart, as the smallest of these are.
    const uint32_t tiny = std::bit_cast<uint32_t>(std::bit_cast<float>(size) + 0.5F) & 0x7ff;
    const uint32_t finite = size < std::bit_cast<uint32_t>(0x1p-14F) ? tiny : normal;
    const uint32_t beyond = x != x ? 0x7e00 : 0x7c00;
    return static_cast<T>((size < std::bit_cast<uint32_t>(0x1p16F) ? finite : beyond) |
                          ((bits >> 16) & 0x8000));
  } else {
    return x;
  }
}

// Integers wrap around, which C++ promises only of unsigned ones that are not promoted to int.
template <class T>
[[gnu::always_inline]] inline auto wrapping(T x) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::make_unsigned_t<T>>(x) + 0U;
  } else {
    return x;
  }
}

struct Add {
  template <class T>
  T operator()(T a, T b) const {
    return static_cast<T>(wrapping(a) + wrapping(b));
  }
};

struct Multiply {
  template <class T>
  T operator()(T a, T b) const {
    return static_cast<T>(wrapping(a) * wrapping(b));
  }
};

// These two keep NaN.
struct Max {
  template <class T>
  T operator()(T a, T b) const {
    return ((a < b) | (b != b)) ? b : a;
  }
};

struct Min {
  template <class T>
  T operator()(T a, T b) const {
    return ((b < a) | (b != b)) ? b : a;
  }
};

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
