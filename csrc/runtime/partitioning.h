// What the plugin's partitioner has made of a program.
#pragma once

#include "graph/tiling.h"

namespace lockstep::runtime {

struct Partitioning {
  // From pjrt::Executable::optimised_module.
  static Partitioning read(std::string_view module, std::span<const graph::Shape> outputs,
                           int64_t devices);

  struct Collective {
    // As XLA calls it, such as "all-gather".
    std::string kind;
    // Of its result on one device.
    int64_t bytes;
    // See graph::Node.
    int64_t origin;
  };

  std::vector<const graph::Tiling*> outputs;
  std::vector<Collective> collectives;
};

}  // namespace lockstep::runtime
