#include "cpu/kernels/loops.h"

namespace lockstep::cpu::kernels {

Loop Loops::combine(graph::Combiner combiner, graph::DType dtype) const {
  using enum graph::Primitive;
  constexpr std::array kPrimitives{kAdd, kMultiply, kMax, kMin};
  return elementwise(kPrimitives.at(static_cast<size_t>(as_on_numbers(combiner, dtype))), dtype,
                     dtype);
}

const Loops& vectorised_loops(std::string_view capability) {
  if (capability == "AVX512") return avx512::loops();
  return capability == "AVX2" ? avx2::loops() : baseline::loops();
}

}  // namespace lockstep::cpu::kernels
