// The evaluator's loops, on runs of exactly their length.

#include "cpu/kernels/loops.h"

#include "cpu/kernels/fixture.h"

namespace lockstep::cpu::kernels {
namespace {

using graph::DType;
using graph::Primitive;

template <class Out, class In>
std::vector<Out> through(Loop loop, const std::vector<In>& a, const std::vector<In>& b = {}) {
  std::vector<Out> out(a.size());
  loop(out.data(), a.data(), b.empty() ? a.data() : b.data(), a.data(), std::ssize(a));
  return out;
}

TEST_P(Kernels, ApproximatedFunctionsAreCloseAndTheSameAnywhereInARun) {
  const std::vector<std::pair<Primitive, double (*)(double)>> functions{
      {Primitive::kExp, std::exp},
      {Primitive::kTanh, std::tanh},
      {Primitive::kErf, std::erf},
      {Primitive::kSigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }}};
  for (const auto& [primitive, oracle] : functions) {
    const Loop loop = vectorised_loops(GetParam()).elementwise(primitive, DType::kF32, DType::kF32);
    for (const float scale : {1e-3F, 2.F, 86.F}) {
      const std::vector<float> x = noise({203}, scale).data;
      const std::vector<float> y = through<float>(loop, x);
      for (size_t i = 0; i < x.size(); ++i) {
        ASSERT_NEAR(y[i], oracle(x[i]), 1e-6 * std::abs(oracle(x[i]))) << name(primitive) << x[i];
        ASSERT_EQ(y[i], through<float>(loop, std::vector{x[i]}).front());
      }
    }
  }
}

TEST_P(Kernels, SigmoidEndsAtZeroAndOne) {
  const std::vector<float> y = through<float>(
      vectorised_loops(GetParam()).transcendental(Primitive::kSigmoid),
      std::vector{-INFINITY, -1e30F, -88.8F, 0.F, 17.F, 1e30F, INFINITY, -88.7F, NAN});
  EXPECT_EQ(std::vector(y.begin(), y.begin() + 7),
            (std::vector{0.F, 0.F, 0.F, .5F, 1.F, 1.F, 1.F}));
  EXPECT_NEAR(y[7] / std::exp(double{-88.7F}), 1, 1e-6);
  EXPECT_TRUE(std::isnan(y[8]));
}

TEST_P(Kernels, GeluAndItsSlopeAreCloseEverywhere) {
  const Loops& loops = vectorised_loops(GetParam());
  const Loop slope = loops.transcendental(Primitive::kGeluSlope);
  std::vector<float> x;
  for (int i = -8 * 1280; i <= 8 * 1280; ++i) {
    x.push_back(static_cast<float>(i) / 1280);
    x.push_back(std::nextafter(x.back(), 0.F));
  }
  const std::vector<float> values = through<float>(loops.transcendental(Primitive::kGelu), x);
  const std::vector<float> slopes = through<float>(slope, x);
  for (size_t i = 0; i < x.size(); ++i) {
    const double at = x[i];
    const double below = std::erfc(-at / std::numbers::sqrt2) / 2;
    const double density = std::exp(-at * at / 2) / std::sqrt(2 * std::numbers::pi);
    ASSERT_NEAR(values[i], at * below, 3e-7 * std::abs(at)) << at;
    ASSERT_NEAR(slopes[i], below + (at * density), 2.5e-7) << at;
  }
  const std::vector<float> ends =
      through<float>(slope, std::vector{-1e30F, 0.F, 1e30F, INFINITY, NAN});
  EXPECT_EQ(std::vector(ends.begin(), ends.begin() + 3), (std::vector{0.F, .5F, 1.F}));
  EXPECT_TRUE(std::isnan(ends[3]) && std::isnan(ends[4]));
}

// gelu adds 1 to it, and so needs more than a small relative error where it nears -1.
TEST_P(Kernels, ErfIsCloseEverywhereAndEndsAtOne) {
  const Loop loop = vectorised_loops(GetParam()).transcendental(Primitive::kErf);
  std::vector<float> x;
  for (int i = -5 * 4096; i <= 5 * 4096; ++i) {
    x.push_back(static_cast<float>(i) / 4096);
    x.push_back(std::nextafter(x.back(), 0.F));
  }
  const std::vector<float> y = through<float>(loop, x);
  for (size_t i = 0; i < x.size(); ++i) {
    ASSERT_NEAR(y[i], std::erf(double{x[i]}), std::abs(x[i]) < 2 ? 3e-7 : 2e-7) << x[i];
    ASSERT_LE(std::abs(y[i]), 1) << x[i];
  }
  const std::vector<float> ends =
      through<float>(loop, std::vector{-INFINITY, -1e30F, -4.F, 4.F, INFINITY, -0.F, NAN});
  EXPECT_EQ(std::vector(ends.begin(), ends.begin() + 6),
            (std::vector{-1.F, -1.F, -1.F, 1.F, 1.F, 0.F}));
  EXPECT_TRUE(std::signbit(ends[5]));
  EXPECT_TRUE(std::isnan(ends[6]));
}

TEST_P(Kernels, EveryFiniteHalfSurvivesWideningAndTiesGoToEven) {
  const Loops& loops = vectorised_loops(GetParam());
  for (const auto& [dtype, infinity] :
       {std::pair(DType::kF16, 0x7c00), std::pair(DType::kBF16, 0x7f80)}) {
    std::vector<uint16_t> bits(infinity);
    std::iota(bits.begin(), bits.end(), 0);
    std::vector<float> wide = through<float>(loops.convert(dtype, DType::kF32), bits);
    EXPECT_EQ(wide[dtype == DType::kF16 ? 0x3c00 : 0x3f80], 1);
    EXPECT_EQ(through<uint16_t>(loops.convert(DType::kF32, dtype), wide), bits);
    for (size_t i = 0; i + 1 < wide.size(); ++i) {
      wide[i] += (wide[i + 1] - wide[i]) / 2;
      bits[i] += i % 2;
    }
    EXPECT_EQ(through<uint16_t>(loops.convert(DType::kF32, dtype), wide), bits);
  }
}

TEST_P(Kernels, HalvesConvertAlikeInRunsOfAnyLength) {
  const Loops& loops = vectorised_loops(GetParam());
  const std::vector<float> wide{1, -2, 65520, -INFINITY, 0x1p-24F, -0.F, std::nanf("0x12345")};
  const std::vector<uint16_t> bits{0x3c00, 0xc000, 0x7c00, 0xfc00, 1, 0x8000, 0x7e00};
  std::vector<float> run;
  std::vector<uint16_t> expected;
  for (size_t i = 0; i < 35; ++i) {
    run.push_back(wide[i % wide.size()]);
    expected.push_back(bits[i % bits.size()]);
    const Loop narrow = loops.convert(DType::kF32, DType::kF16);
    ASSERT_EQ(through<uint16_t>(narrow, run), expected);
    const auto widened = through<float>(loops.convert(DType::kF16, DType::kF32), expected);
    ASSERT_EQ(through<uint16_t>(narrow, widened), expected);
  }
}

// x < 0 ? floor(x) : 2 - x, whose subtraction hands its result on in registers.
TEST_P(Kernels, AChainTakesWholePiecesAndLeavesTheRest) {
  const Loops& loops = vectorised_loops(GetParam());
  enum Name : uint8_t { kX, kZero, kTwo, kIsNegative, kFloor, kDifference, kResult };
  const auto on_floats = [&](Primitive primitive) {
    return loops.elementwise(primitive, DType::kF32, DType::kF32);
  };
  const Loop less = loops.compare(graph::Direction::kLess, DType::kF32);
  const Loop floor = on_floats(Primitive::kFloor);
  const Loop subtract = on_floats(Primitive::kSubtract);
  const Loop select = on_floats(Primitive::kSelect);
  ASSERT_EQ(loops.links_of(floor), nullptr);
  const std::vector<Instruction> chain{
      {less, {kX, kZero}, kIsNegative, loops.links_of(less)->back(), {4, 4}, 1},
      {floor, {kX}, kFloor, loops.link_through_loop, {4}, 4},
      {subtract, {kTwo, kX}, kDifference, loops.links_of(subtract)->back(), {4, 4}, 4, false},
      {select,
       {kIsNegative, kFloor, kDifference},
       kResult,
       loops.links_of(select)->at(2),
       {1, 4, 4},
       4,
       true,
       true}};
  for (const int64_t count : {1, 127, 128, 1000}) {
    std::vector tiles(kResult + 1, std::vector<float>(kLongestPiece));
    tiles[kX] = noise({count}, 5).data;
    tiles[kTwo].assign(kLongestPiece, 2);
    tiles[kResult].assign(count, NAN);
    std::vector<Register> registers(tiles.size());
    for (size_t i = 0; i < tiles.size(); ++i)
      registers[i] = {reinterpret_cast<std::byte*>(tiles[i].data()),
                      i == kX || i == kResult ? -1 : 0};
    const int64_t done = loops.run_chain(chain.data(), registers.data(), count);
    ASSERT_LT(count - done, kLongestPiece);
    EXPECT_EQ(tiles[kDifference], std::vector<float>(kLongestPiece));
    for (const Instruction& each : chain) each.run_loop(registers.data(), done, count - done);
    for (int64_t i = 0; i < count; ++i) {
      const float x = tiles[kX][i];
      ASSERT_EQ(tiles[kResult][i], x < 0 ? std::floor(x) : 2 - x);
    }
  }
}

TEST_P(Kernels, NoDivisionOfIntegersTraps) {
  const Loop loop =
      vectorised_loops(GetParam()).elementwise(Primitive::kDivide, DType::kI64, DType::kI64);
  EXPECT_EQ(through<int64_t>(loop, Ints{INT64_MIN, 7, -7}, Ints{-1, 0, 2}),
            (Ints{INT64_MIN, -1, -3}));
}

TEST_P(Kernels, RowsAreAddedInOrderWithinTheirShareOfTheTable) {
  constexpr int64_t kRows = 6;
  constexpr int64_t kTerms = 700;
  std::vector<int64_t> indices;
  std::vector<int64_t> places;
  for (int64_t i = 0; i < kTerms; ++i) {
    indices.push_back((i / 3 % (kRows + 2)) - 1);
    places.push_back((i * 5 % (kRows + 2)) - 1);
  }
  const std::vector<float> weights = noise({kTerms}).data;
  for (const int64_t width : {8, 16, 21, 32, 64, 128}) {
    const std::vector<float> source = noise({kRows, width}).data;
    std::vector<float> got = noise({kRows, width}).data;
    std::vector<float> want = got;
    for (int64_t i = 0; i < kTerms; ++i) {
      const int64_t place = std::clamp<int64_t>(places[i], 0, kRows - 1);
      for (int64_t j = 0; j < width && indices[i] >= 2 && indices[i] < kRows; ++j)
        want[(indices[i] * width) + j] += source[(place * width) + j] * weights[i];
    }
    vectorised_loops(GetParam())
        .add_rows({got.data(), source.data(), width, width, kRows - 1, indices, places.data(),
                   weights.data(), 1},
                  2, kRows);
    EXPECT_EQ(got, want) << width;
  }
}

TEST_P(Kernels, CopiesTranspose) {
  for (int round = 0; round < 20; ++round) {
    const int64_t rows = one_of({1, 4, 16, 19, 32});
    const int64_t columns = one_of({1, 3, 16, 32, 37});
    const Floats from = noise({columns, rows});
    Floats to({rows, columns});
    vectorised_loops(GetParam())
        .copy(reinterpret_cast<std::byte*>(to.data.data()), {columns, 1},
              reinterpret_cast<const std::byte*>(from.data.data()), {1, rows}, rows, columns,
              sizeof(float));
    for (int64_t i = 0; i < rows * columns; ++i)
      ASSERT_EQ(to.data[i], from.data[(i % columns * rows) + (i / columns)]);

    std::vector<uint16_t> numbered(rows * columns);
    std::iota(numbered.begin(), numbered.end(), 1);
    std::vector<uint16_t> turned(rows * columns);
    vectorised_loops(GetParam())
        .copy(reinterpret_cast<std::byte*>(turned.data()), {columns, 1},
              reinterpret_cast<const std::byte*>(numbered.data()), {1, rows}, rows, columns,
              sizeof(uint16_t));
    for (int64_t i = 0; i < rows * columns; ++i)
      ASSERT_EQ(turned[i], 1 + (i % columns * rows) + (i / columns));
  }
}

TEST_P(Kernels, AFoldDealsTermsToTheSameLanesEitherWay) {
  const Folds folds = vectorised_loops(GetParam()).folds(graph::Combiner::kSum, DType::kF32);
  for (int round = 0; round < 20; ++round) {
    const int64_t first = one_of({0, 3, 7});
    const Floats terms = noise({one_of({1, 4, 8, 29})});
    Doubles expected(kFoldLanes);
    for (size_t i = 0; i < terms.data.size(); ++i)
      expected[(first + i) % kFoldLanes] += terms.data[i];
    for (const bool is_along : {true, false}) {
      Doubles lanes(kFoldLanes, NAN);
      folds.start(lanes.data(), kFoldLanes);
      const float* const data = terms.data.data();
      is_along ? folds.along(lanes.data(), data, 1, std::ssize(terms.data), first, data)
               : folds.across(lanes.data(), data, 1, std::ssize(terms.data), first);
      EXPECT_EQ(lanes, expected);
    }
  }
}

}  // namespace
}  // namespace lockstep::cpu::kernels
