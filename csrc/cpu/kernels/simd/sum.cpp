#include "cpu/kernels/simd/sum.h"

#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/tiles.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

void add_up(std::span<const float> shares, std::span<float> total) {
  thread_local std::vector<double> sums;
  sums.assign(total.size(), 0);
  for (; !shares.empty(); shares = shares.subspan(total.size()))
    std::ranges::transform(sums, shares, sums.begin(), std::plus<>());
  std::ranges::transform(sums, total.begin(), [](double sum) { return static_cast<float>(sum); });
}

void sum(const FloatCall& call) {
  const auto [length, width] = encoding::decode<SumParameters>(call.parameters);
  const int64_t matrices = call.results[0].size() / width;
  const int64_t block_rows = std::min(length, width == 1 ? 1 << 14 : kSummedRows);
  const int64_t blocks = parts(length, block_rows);
  const float* const input = call.in(0);

  std::vector<float> shares(matrices * blocks * width);
  call.for_each_row(matrices * blocks, block_rows * width, [&](int64_t task) {
    const int64_t first = task % blocks * block_rows;
    const int64_t count = std::min(block_rows, length - first);
    const float* const rows = input + (((task / blocks * length) + first) * width);
    if (width == 1) {
      shares[task] = sum_along(count, [&](auto part) { return part.get(rows); });
    } else {
      add_rows(count, width, &shares[task * width],
               [&](int64_t row, auto part) { return part.get(rows + row); });
    }
  });
  for (int64_t matrix = 0; matrix < matrices; ++matrix) {
    add_up(std::span(shares).subspan(matrix * blocks * width, blocks * width),
           {call.out(0) + (matrix * width), static_cast<size_t>(width)});
  }
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
