// A device on the real CPU plugin, with vectors of floats for values.
#pragma once

#include <cstring>

#include "cpu/platform.h"
#include "graph/arithmetic.h"
#include "runtime/device.h"

namespace lockstep::testing {

using Floats = std::vector<float>;

inline cpu::KernelPlatform& cpu_platform() {
  static const runtime::Settings settings{CPU_PLUGIN, {{"cpu_device_count", int64_t{1}}}};
  static auto& platform = *new cpu::KernelPlatform(
      open_client(settings), settings, "DEFAULT", [](const std::string&) {}, nullptr);
  return platform;
}

// As a base, it outlives the device. Each test so starts with no programs.
struct OwnCompiler {
  runtime::Compiler programs;
};

class CpuDevice : OwnCompiler, public runtime::Device {
 public:
  explicit CpuDevice(runtime::Limits limits = {},
                     const runtime::Platform& platform = cpu_platform())
      : OwnCompiler{runtime::Compiler(platform)},
        Device(programs, 0, {}, [](const std::string&) {}, limits) {}

  graph::Value put(const Floats& numbers) {
    return upload({graph::DType::kF32, {std::ssize(numbers)}}, numbers.data());
  }

  Floats get(const graph::Value& value) {
    Floats numbers(value.size());
    std::memcpy(numbers.data(), read({&value, 1}).front().data(), value.shape().bytes());
    return numbers;
  }
};

}  // namespace lockstep::testing
