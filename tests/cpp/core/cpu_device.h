// A device on the real CPU plugin, with vectors of floats for values.
#pragma once

#include <cstring>

#include "graph/arithmetic.h"
#include "runtime/process.h"

namespace lockstep::testing {

using Floats = std::vector<float>;

inline const runtime::Platform& cpu_platform() {
  static const auto& platform = *new runtime::Platform(
      runtime::open_platform({CPU_PLUGIN, {{"cpu_device_count", int64_t{1}}}}));
  return platform;
}

// As a base, it outlives the device. Each test so starts with no programs.
struct OwnCompiler {
  runtime::Compiler programs{cpu_platform()};
};

class CpuDevice : OwnCompiler, public runtime::Device {
 public:
  explicit CpuDevice(runtime::Limits limits = {})
      : Device(programs, 0, {}, [](const std::string&) {}, limits) {}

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
