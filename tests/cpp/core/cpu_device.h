// A device on the real CPU plugin, with vectors of floats for values.
#pragma once

#include <cstring>

#include "graph/arithmetic.h"
#include "runtime/process.h"

namespace lockstep::testing {

using Floats = std::vector<float>;

inline const runtime::Target& cpu_target() {
  static const auto& target =
      *new runtime::Target(runtime::open_target({CPU_PLUGIN, {{"cpu_device_count", int64_t{1}}}}));
  return target;
}

class CpuDevice : public runtime::Device {
 public:
  explicit CpuDevice(runtime::Limits limits = {})
      : Device(cpu_target(), {}, [](const std::string&) {}, limits) {}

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
