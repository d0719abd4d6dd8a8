#include "cpu/kernels/simd/tiny_products.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// Of a product's three matrices. More take longer to move into the lanes than a tile does to start.
constexpr int64_t kMostNumbers = 256;

int64_t numbers_in(Sizes sizes) {
  return ((sizes.rows + sizes.columns) * sizes.depth) + (sizes.rows * sizes.columns);
}

// Element (i, j) of each matrix goes to vector `i * columns + j`.
void read_into_lanes(const std::array<Matrix, kLanes>& matrices, int64_t rows, int64_t columns,
                     Vector* to) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      const int64_t place = matrices.front().at(i, j) - matrices.front().data;
      *to++ = [&]<size_t... kLane>(std::index_sequence<kLane...>) {
        return Vector{matrices[kLane].data[place]...};
      }(std::make_index_sequence<kLanes>());
    }
  }
}

}  // namespace

bool are_tiny(const Batch& batch) {
  return batch.count() >= kLanes && numbers_in(batch.sizes()) <= kMostNumbers;
}

void multiply_batch_of_tiny(const FloatCall& call, const Batch& batch) {
  const Sizes sizes = batch.sizes();
  const int64_t count = batch.count();
  call.for_each_row(parts(count, kLanes), kLanes * numbers_in(sizes), [&](int64_t group) {
    const auto [rows, depth, columns] = sizes;
    const int64_t first = group * kLanes;
    std::array<Matrix, kLanes> lefts;
    std::array<Matrix, kLanes> rights;
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      const Batch::Part part{std::min(first + lane, count - 1)};
      lefts[lane] = batch.left<float>(part);
      rights[lane] = batch.right<float>(part);
    }
    std::array<Vector, kMostNumbers> room;
    Vector* const left = room.data();
    Vector* const right = left + (rows * depth);
    Vector* const sums = right + (depth * columns);
    read_into_lanes(lefts, rows, depth, left);
    read_into_lanes(rights, depth, columns, right);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) {
        Vector sum{};
        for (int64_t k = 0; k < depth; ++k) sum += left[(i * depth) + k] * right[(k * columns) + j];
        sums[(i * columns) + j] = sum;
      }
    }
    transpose(reinterpret_cast<const float*>(sums), kLanes, rows * columns,
              std::min(kLanes, count - first),
              [out = batch.out<float>({first}), size = rows * columns](int64_t lane) {
                return out + (lane * size);
              });
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
