#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/tiles.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

void add_rows(const float* rows, int64_t count, int64_t width, float* __restrict sums) {
  int64_t row = 0;
  for (; row + 4 <= count; row += 4, rows += 4 * width) {
    for (int64_t i = 0; i < width; ++i)
      sums[i] += (rows[i] + rows[width + i]) + (rows[(2 * width) + i] + rows[(3 * width) + i]);
  }
  for (; row < count; ++row, rows += width) {
    for (int64_t i = 0; i < width; ++i) sums[i] += rows[i];
  }
}

}  // namespace

// Blocks of rows are summed apart, whatever the threads, and their sums are added in double.
void sum(const FloatCall& call) {
  const auto [length, width] = encoding::decode<SumParameters>(call.parameters);
  const int64_t matrices = call.results[0].size() / width;
  const int64_t block_rows = std::min<int64_t>(length, width == 1 ? 1 << 14 : 128);
  const int64_t blocks = parts(length, block_rows);
  const float* const input = call.in(0);
  float* const output = call.out(0);

  std::vector<float> shares(matrices * blocks * width);
  call.for_each_row(matrices * blocks, block_rows * width, [&](int64_t task) {
    const int64_t first = task % blocks * block_rows;
    const int64_t count = std::min(block_rows, length - first);
    const float* const rows = input + (((task / blocks * length) + first) * width);
    if (width == 1) {
      shares[task] = sum_along(count, [&](auto part) { return part.get(rows); });
    } else {
      add_rows(rows, count, width, &shares[task * width]);
    }
  });

  std::vector<double> totals(width);
  const float* share = shares.data();
  for (int64_t matrix = 0; matrix < matrices; ++matrix) {
    for (int64_t block = 0; block < blocks; ++block, share += width) {
      for (int64_t i = 0; i < width; ++i) totals[i] = (block > 0 ? totals[i] : 0) + share[i];
    }
    for (int64_t i = 0; i < width; ++i)
      output[(matrix * width) + i] = static_cast<float>(totals[i]);
  }
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
