// The device's random stream is that of graph/splitmix.h. An op reserves its stretch of states when
// it is recorded, so results do not depend on where the graph is cut.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

#include "graph/node.h"

namespace lockstep::tensor {

const at::Generator& default_generator(c10::DeviceIndex index);
at::Generator new_generator(c10::DeviceIndex index);

uint64_t state_of(const at::Generator& generator);

// Uniform u64 values. With no generator, from the current device's default one.
graph::Value random_bits(graph::IntSpan dims, const std::optional<at::Generator>& generator);
// Takes the next `count` numbers of the stream, and returns the state of the first.
graph::Value reserve_random_bits(int64_t count, const std::optional<at::Generator>& generator);

// A CPU generator seeded from the device's stream, for ops that fall back to the CPU.
at::Generator cpu_generator_from(const std::optional<at::Generator>& generator);

}  // namespace lockstep::tensor
