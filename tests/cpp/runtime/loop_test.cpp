#include "graph/loop.h"

#include <gmock/gmock.h>

#include "cpu/cpu_device.h"
#include "graph/body.h"

namespace lockstep::graph {
namespace {

using lockstep::testing::CpuDevice;
using ::testing::ElementsAre;

TEST(Loop, MayNestAndUseWhatLiesOutside) {
  CpuDevice device;
  const Value weights = device.put({1, 10});
  const Value total = loop(3, {device.put({0, 0})}, [&](const Value& row, const Values& outer) {
    // It starts from a constant, so only its body ties it to the outer loop.
    const Values inner =
        loop(4, {zeros(weights.shape())}, [&](const Value& column, const Values& sum) {
          return Values{sum[0] + (weights * convert(row * column, DType::kF32))};
        });
    return Values{outer[0] + inner[0]};
  })[0];
  EXPECT_THAT(device.get(total), ElementsAre(18, 180));
}

TEST(Loop, EndsAtItsConditionOrItsLimit) {
  CpuDevice device;
  const auto doubled_past_100 = [&](int64_t most_passes) {
    const auto body = [](const Value& /*index*/, const Values& last) {
      const Value next = last[1] * 2;
      return Values{reshape(next < 100, {}), next};
    };
    return device.get(
        loop_while(most_passes, {constant(DType::kBool, 1), device.put({3})}, body)[1]);
  };
  EXPECT_THAT(doubled_past_100(1000), ElementsAre(192));
  EXPECT_THAT(doubled_past_100(2), ElementsAre(12));
  EXPECT_THAT(doubled_past_100(0), ElementsAre(3));
}

TEST(Loop, RepeatsARecordedPassWhoseValuesStayTheFirsts) {
  CpuDevice device;
  const Value first = device.put({1, 2});
  const uint64_t since = Node::now();
  const Values inputs{barrier(integer_constant(DType::kI64, 0)), barrier(first)};
  const Value next = (inputs[1] * 2) + convert(inputs[0], DType::kF32);
  Values captured;
  const Body body(inputs, {next}, since, captured);
  const Value last = loop(3, {first}, [&](const Value& index, const Values& carried) {
    return Values{body({index, carried[0]}).front()};
  })[0];
  EXPECT_THAT(device.get(last), ElementsAre(12, 20));
  EXPECT_THAT(device.get(next), ElementsAre(2, 4));
}

}  // namespace
}  // namespace lockstep::graph
