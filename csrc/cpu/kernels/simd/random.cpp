#include "cpu/kernels/simd/random.h"

#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/tiles.h"
#include "graph/splitmix.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

void draw_uniform(const Array& draws, int64_t first, std::span<float> out, int64_t stride) {
  using namespace graph::splitmix;
  uint64_t state = *reinterpret_cast<const uint64_t*>(draws.data) + (first * kStep);
  for (float& number : out) {
    number = static_cast<float>(static_cast<int32_t>(mix(state) >> 40)) * 0x1p-24F;
    state += stride * kStep;
  }
}

void uniform(const FloatCall& call) {
  constexpr int64_t kPiece = 1 << 12;
  const int64_t size = call.results[0].size();
  call.for_each_row(parts(size, kPiece), kPiece, [&](int64_t piece) {
    const int64_t first = piece * kPiece;
    draw_uniform(call.operands[0], first,
                 std::span(call.out(0) + first, std::min(kPiece, size - first)));
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
