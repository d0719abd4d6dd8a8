#include <gmock/gmock.h>

#include "cpu/cpu_device.h"

namespace lockstep::cpu {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

TEST(Kernel, FailsItsProgramAndLeavesTheDeviceUsable) {
  testing::CpuDevice device;
  testing::cpu_platform().add_kernel("test.fail", [](const kernels::Call& call) {
    throw std::runtime_error("kernel " + std::to_string(call.parameters[0]));
  });
  const graph::Value x = device.put({1, 2});
  const graph::Value poisoned =
      custom_call("test.fail", {x}, std::array{x.shape()}, graph::Ints{42}).front();

  for (int read = 0; read < 2; ++read) {
    EXPECT_THAT([&] { device.get(poisoned); },
                ThrowsMessage<std::runtime_error>(HasSubstr("kernel 42")));
  }
  EXPECT_EQ(device.get(x + x), (testing::Floats{2, 4}));
}

TEST(Kernel, IsToldEveryDType) {
  static std::vector<graph::DType> seen;
  testing::cpu_platform().add_kernel("test.dtypes", [](const kernels::Call& call) {
    for (const kernels::Array& operand : call.operands) seen.push_back(operand.dtype);
  });
  testing::CpuDevice device;
  const graph::Value x = device.put({1});
  graph::Values operands;
  std::vector<graph::DType> all;
  for (int number = 0; number < static_cast<int>(graph::DType::kToken); ++number)
    operands.push_back(convert(x, all.emplace_back(static_cast<graph::DType>(number))));
  device.get(custom_call("test.dtypes", operands, std::array{x.shape()}).front());
  EXPECT_EQ(seen, all);
}

}  // namespace
}  // namespace lockstep::cpu
