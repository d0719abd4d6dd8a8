#include "cpu/kernels/vectorised.h"

namespace lockstep::cpu::kernels {

graph::Ints MatmulParameters::encode() const {
  return graph::joined(graph::Ints{depth}, graph::joined(left_strides, right_strides));
}

MatmulParameters MatmulParameters::decode(graph::IntSpan words) {
  const size_t rank = words.size() / 2;
  return {words.front(), words.subspan(1, rank), words.last(rank)};
}

std::span<const Entry> vectorised_kernels(std::string_view capability) {
  if (capability == "AVX512") return avx512::entries();
  return capability == "AVX2" ? avx2::entries() : baseline::entries();
}

bool has_bfloat16_products(std::string_view capability) {
  return capability == "AVX512" && __builtin_cpu_supports("avx512bf16");
}

int64_t lanes_of(std::string_view capability) {
  if (capability == "AVX512") return 16;
  return capability == "AVX2" ? 8 : 4;
}

bool has_narrow_groups(std::string_view capability, int64_t width) {
  return width == 2 || width == 4 || (width == 8 && lanes_of(capability) >= 8);
}

}  // namespace lockstep::cpu::kernels
