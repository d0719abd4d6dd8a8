// Calls kernels on arrays of exactly their size, so that the address sanitizer sees any access
// beyond one. Oracles are plain loops in double, and gradients are checked against their slopes.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

#include "cpu/kernels/vectorised.h"
#include "encoding/words.h"

namespace lockstep::cpu::kernels {

using graph::Ints;
using Doubles = std::vector<double>;
using Inputs = std::vector<Doubles>;
using Oracle = std::function<Doubles(const Inputs&)>;

struct Floats {
  // A number that a kernel leaves unwritten fails every comparison.
  explicit Floats(Ints given, float fill = NAN)
      : dims(std::move(given)), data(graph::product(dims), fill) {}
  Doubles wide() const { return {data.begin(), data.end()}; }

  Ints dims;
  std::vector<float> data;
  // What a kernel is told that the bytes are.
  graph::DType dtype = graph::DType::kF32;
};

// In a buffer of its own size, unless that is odd. The numbers of `wide` are cut short to equal it.
inline Floats as_bfloat16(Floats& wide) {
  Floats narrow({(std::ssize(wide.data) + 1) / 2}, 0);
  narrow.dims = wide.dims;
  narrow.dtype = graph::DType::kBF16;
  for (size_t i = 0; i < wide.data.size(); ++i) {
    const uint32_t bits = std::bit_cast<uint32_t>(wide.data[i]) & 0xffff0000U;
    wide.data[i] = std::bit_cast<float>(bits);
    float& pair = narrow.data[i / 2];
    pair = std::bit_cast<float>(std::bit_cast<uint32_t>(pair) | (i % 2 == 0 ? bits >> 16 : bits));
  }
  return narrow;
}

// Claims three threads, so that kernels split large work, and runs the tasks last to first.
class Backwards final : public Caller {
 public:
  int64_t thread_count() const override { return 3; }
  void parallel_for(int64_t count, const std::function<void(int64_t)>& task) const override {
    while (count-- > 0) task(count);
  }
  Completion defer() const override { throw std::logic_error("these kernels finish at once"); }
};

// The parameter is an instruction set.
class Kernels : public testing::TestWithParam<std::string> {
 protected:
  static constexpr double kTolerance = 2e-4;

  void SetUp() override {
    if ((GetParam() == "AVX2" && !__builtin_cpu_supports("avx2")) ||
        (GetParam() == "AVX512" && !__builtin_cpu_supports("avx512vl"))) {
      GTEST_SKIP() << "this processor lacks " << GetParam();
    }
  }

  int64_t one_of(const Ints& numbers) { return numbers[chance_() % numbers.size()]; }

  Floats noise(Ints dims, float scale = 1) {
    Floats array(std::move(dims));
    for (float& number : array.data)
      number = std::uniform_real_distribution(-scale, scale)(chance_);
    return array;
  }

  Floats whole_numbers(Ints dims) {
    Floats array = noise(std::move(dims));
    for (float& number : array.data) number = static_cast<float>(std::lround(number));
    return array;
  }

  static void call(std::string_view name, const std::vector<Floats*>& operands,
                   const std::vector<Floats*>& results, const Ints& parameters = {}) {
    const auto arrays = [](const std::vector<Floats*>& all) {
      std::vector<Array> views;
      views.reserve(all.size());
      for (Floats* each : all)
        views.push_back({reinterpret_cast<std::byte*>(each->data.data()), each->dtype, each->dims});
      return views;
    };
    const auto entries = vectorised_kernels(GetParam());
    const auto entry = std::ranges::find(entries, name, &Entry::name);
    ASSERT_NE(entry, entries.end());
    entry->kernel({arrays(operands), arrays(results), parameters, Backwards()});
  }

  // `expected` may go on after it.
  static void expect_near(const Floats& found, const Doubles& expected,
                          double tolerance = kTolerance) {
    for (size_t i = 0; i < found.data.size(); ++i)
      ASSERT_NEAR(found.data[i], expected.at(i), tolerance * (1 + std::abs(expected[i]))) << i;
  }

  // Each of `found` is the gradient of <grad, oracle(inputs)> for the input at its position.
  void expect_gradients(const Oracle& oracle, const Inputs& inputs, const Doubles& grad,
                        const Inputs& found) {
    constexpr double kStep = 1e-5;
    for (size_t index = 0; index < found.size(); ++index) {
      const Doubles direction = noise({std::ssize(inputs[index])}).wide();
      const auto at = [&](double step) {
        Inputs moved = inputs;
        for (size_t i = 0; i < direction.size(); ++i) moved[index][i] += step * direction[i];
        return inner(grad, oracle(moved));
      };
      EXPECT_NEAR(inner(found[index], direction), (at(kStep) - at(-kStep)) / (2 * kStep),
                  kTolerance * (1 + std::sqrt(inner(found[index], found[index]))))
          << "input " << index;
    }
  }

 private:
  static double inner(const Doubles& a, const Doubles& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  }

  std::mt19937 chance_{0};
};

}  // namespace lockstep::cpu::kernels
