// One of a platform's devices or, where programs are partitioned, all of this process's as one.
#pragma once

#include "runtime/platform.h"

namespace lockstep::runtime {

PJRT_Buffer_Type buffer_type(graph::DType dtype);

// Smaller requests for memory are not worth a check.
inline constexpr int64_t kSurelyFits = int64_t{64} << 20;

struct Target {
  // `index` counts the devices of this process.
  Target(const Platform& platform, int index);

  Memory upload(graph::Shape shape, const void* row_major) const;
  // Each device gets only its tile.
  Memory upload(graph::Shape shape, const graph::Tiling* tiling, const std::byte* row_major) const;
  Memory zeros(graph::Shape shape) const;
  Memory copy(graph::Shape shape, const Memory& of_another_device) const;
  bool has_room(int64_t bytes) const {
    return bytes < kSurelyFits || platform.has_room(device, bytes);
  }

  const Platform& platform;
  int index;
  PJRT_Device* device;
  int rank;

  struct Member {
    int rank;
    PJRT_Device* device;
  };
  // In the order of their ranks. Empty unless partitioned programs run here.
  std::vector<Member> members;
};

}  // namespace lockstep::runtime
