#include "transport/reduction.h"

#include <gmock/gmock.h>

#include <cmath>

namespace lockstep::transport {
namespace {

using c10::ScalarType;

template <class T>
T reduced(ReduceOp op, ScalarType dtype, std::initializer_list<T> numbers) {
  std::vector<const std::byte*> sources;
  for (const T& number : numbers) sources.push_back(reinterpret_cast<const std::byte*>(&number));
  T result{};
  reduce({op, dtype, static_cast<int>(numbers.size())}, sources,
         std::as_writable_bytes(std::span(&result, 1)));
  return result;
}

TEST(Reduction, NaNWinsFromEitherSide) {
  for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax}) {
    EXPECT_TRUE(std::isnan(reduced<float>(op, ScalarType::Float, {NAN, 1, 2})));
    EXPECT_TRUE(std::isnan(reduced<float>(op, ScalarType::Float, {1, 2, NAN})));
  }
}

TEST(Reduction, SixteenBitFloatsRoundOnce) {
  // 256 + 1 would round back to 256 each time.
  EXPECT_EQ(reduced<c10::BFloat16>(ReduceOp::kSum, ScalarType::BFloat16, {256, 1, 1}), 258);
}

TEST(Reduction, IntegersWrapAround) {
  EXPECT_EQ(reduced<int32_t>(ReduceOp::kSum, ScalarType::Int, {INT32_MAX, 1}), INT32_MIN);
  EXPECT_EQ(reduced<uint16_t>(ReduceOp::kProduct, ScalarType::UInt16, {65535, 65535}), 1);
}

TEST(Reduction, RefusesOpsThatMakeNoSense) {
  EXPECT_FALSE(can_reduce(ReduceOp::kAnd, ScalarType::Float));
  EXPECT_FALSE(can_reduce(ReduceOp::kMax, ScalarType::ComplexFloat));
  EXPECT_FALSE(can_reduce(ReduceOp::kAverage, ScalarType::Bool));
}

}  // namespace
}  // namespace lockstep::transport
