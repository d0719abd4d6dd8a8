#include "graph/splitmix.h"

#include <bit>

#include "graph/arithmetic.h"

namespace lockstep::graph::splitmix {

Value bits_at(const Value& first, const Value& places) {
  const auto number = [](uint64_t bits) {
    return integer_constant(DType::kU64, std::bit_cast<int64_t>(bits));
  };
  return mix(first + places * number(kStep), number);
}

Value uniform_at(const Value& first, const Value& places) {
  return convert(convert(bits_at(first, places) >> 40, DType::kI32), DType::kF32) * 0x1p-24;
}

}  // namespace lockstep::graph::splitmix
