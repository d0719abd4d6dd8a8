#include "runtime/storage.h"

#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "cpu/cpu_device.h"

namespace lockstep::runtime {
namespace {

using graph::DType;
using graph::Ints;
using testing::Floats;

struct Matrix {
  graph::View view() const { return {DType::kF32, sizes, strides, offset}; }

  // Where each element lies, in row-major order.
  Ints positions() const {
    Ints all;
    for (int64_t i = 0; i < sizes[0] * sizes[1]; ++i)
      all.push_back(offset + (i / sizes[1] * strides[0]) + (i % sizes[1] * strides[1]));
    return all;
  }

  Ints sizes;
  Ints strides;
  int64_t offset;
};

// It has no two elements in one place, and ends before element 64.
Matrix random_matrix(std::mt19937& random) {
  const auto up_to = [&](int64_t last) {
    return std::uniform_int_distribution<int64_t>(1, last)(random);
  };
  const int64_t columns = up_to(4);
  const int64_t step = up_to(2);
  Matrix matrix{{up_to(4), columns}, {(columns * step) + up_to(3) - 1, step}, up_to(25) - 1};
  if (up_to(2) == 1) {
    std::ranges::reverse(matrix.sizes);
    std::ranges::reverse(matrix.strides);
  }
  return matrix;
}

TEST(Storage, RandomViewsReadAndWriteAsMemoryDoes) {
  testing::CpuDevice device;
  for (unsigned seed = 0; seed < 8; ++seed) {
    std::mt19937 random(seed);
    Storage storage(64 * sizeof(float));
    Floats memory(64);
    for (int step = 0; step < 8; ++step) {
      const Matrix written = random_matrix(random);
      Floats numbers(written.positions().size());
      std::iota(numbers.begin(), numbers.end(), 100 * (step + 1));
      storage.write(written.view(), reshape(device.put(numbers), written.sizes));
      for (size_t i = 0; i < numbers.size(); ++i) memory[written.positions()[i]] = numbers[i];

      const Matrix read = random_matrix(random);
      Floats expected;
      for (const int64_t position : read.positions()) expected.push_back(memory[position]);
      ASSERT_EQ(device.get(storage.read(read.view())), expected)
          << "seed " << seed << ", step " << step;
    }
  }
}

TEST(Storage, KeepsTheValuesInABucketApart) {
  const graph::Value first = graph::parameter({DType::kF32, {2, 3}});
  const graph::Value second = graph::parameter({DType::kF32, {1, 2}});
  const Matrix front{{2, 3}, {3, 1}, 0};
  const Matrix back{{1, 2}, {2, 1}, 6};
  const Matrix whole{{1, 8}, {8, 1}, 0};
  Storage bucket(8 * sizeof(float));
  bucket.write(front.view(), first);
  bucket.write(back.view(), second);
  EXPECT_EQ(&bucket.read(front.view()).node(), &first.node());
  const graph::Values pieces = bucket.read_pieces(whole.view());
  ASSERT_EQ(pieces.size(), 2);
  EXPECT_EQ(&pieces[1].node(), &second.node());
}

}  // namespace
}  // namespace lockstep::runtime
