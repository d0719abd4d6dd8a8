// A PJRT client, and one of its devices.
#pragma once

#include "graph/shape.h"
#include "pjrt/client.h"
#include "runtime/disk_cache.h"

namespace lockstep::runtime {

// What the devices of a process share.
struct Platform {
  std::shared_ptr<const pjrt::Client> client;
  // Those of the whole job, in ascending order. A device's place here is its rank.
  std::vector<int> device_ids;
  // Whether the device is the CPU, and whether its programs may then call Lockstep's kernels.
  bool is_host = false;
  bool has_kernels = false;
  // Fields of XLA's DebugOptions.
  pjrt::Options compiler_options;
  DiskCache disk_cache;
};

struct Target : Platform {
  // `index` counts the devices of this process.
  Target(const Platform& platform, int index);

  pjrt::Buffer upload(graph::Shape shape, const void* row_major) const;
  bool has_room(int64_t bytes) const;

  int index;
  PJRT_Device* device;
  int rank;
};

}  // namespace lockstep::runtime
