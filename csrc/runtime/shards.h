// A value of a partitioned program: a buffer on each of this process's devices.
#pragma once

#include "graph/tiling.h"
#include "pjrt/client.h"

namespace lockstep::runtime {

struct Target;

struct Shards {
  // Gives each device its tile of a whole row-major value.
  static Shards cut(const Target& target, graph::Shape shape, const graph::Tiling* tiling,
                    const std::byte* row_major);
  // The reverse. This process must have every tile.
  void join(std::byte* row_major) const;

  const Target* target;
  graph::Shape shape;
  const graph::Tiling* tiling;
  // One for each of the target's members.
  std::vector<pjrt::Buffer> buffers;
};

}  // namespace lockstep::runtime
