// Gradients have rows of zeros wherever a batch is padded or its labels are ignored. Products leave
// those out, but only if the other factor is finite, so that no NaN is lost.
#pragma once

#include "cpu/kernels/simd/numbers.h"
#include "cpu/kernels/simd/vector.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

template <class Element>
using BitsOf = std::conditional_t<sizeof(Element) == sizeof(float), uint32_t, uint16_t>;

// All bits but the sign's.
template <class Element>
constexpr BitsOf<Element> kUnsigned = std::numeric_limits<BitsOf<Element>>::max() / 2;

// Whether `test` of any element's bits sets the sign's bit.
template <class Element, class Test>
bool has_any(const void* elements, int64_t count, const Test& test) {
  using Bits = BitsOf<Element>;
  Bits found = 0;
  for (int64_t i = 0; i < count; ++i) {
    Bits bits;
    std::memcpy(&bits, static_cast<const Element*>(elements) + i, sizeof(bits));
    found |= static_cast<Bits>(test(bits));
  }
  return found > kUnsigned<Element>;
}

// Most rows that are not are known by their ends.
template <class Element>
bool are_zeros(const Element* row, int64_t count) {
  const auto is_not_zero = [](auto bits) {
    const auto size = bits & kUnsigned<Element>;
    return size + kUnsigned<Element>;
  };
  return widened(row[0]) == 0 && widened(row[count - 1]) == 0 &&
         !has_any<Element>(row, count, is_not_zero);
}

template <class Element>
bool are_finite(const void* elements, int64_t count) {
  return !has_any<Element>(elements, count, [](auto bits) {
    constexpr uint32_t kExponentUnit = 1U << ((8 * sizeof(bits)) - 9);
    return (bits & (0xff * kExponentUnit)) + kExponentUnit;
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
