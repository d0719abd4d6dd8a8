#include "runtime/target.h"

#include <algorithm>
#include <array>

#include "runtime/memory.h"

namespace lockstep::runtime {
namespace {

// In the order of graph::DType.
constexpr std::array kBufferTypes{
    PJRT_Buffer_Type_PRED, PJRT_Buffer_Type_S8,  PJRT_Buffer_Type_S16,  PJRT_Buffer_Type_S32,
    PJRT_Buffer_Type_S64,  PJRT_Buffer_Type_U8,  PJRT_Buffer_Type_U16,  PJRT_Buffer_Type_U32,
    PJRT_Buffer_Type_U64,  PJRT_Buffer_Type_F16, PJRT_Buffer_Type_BF16, PJRT_Buffer_Type_F32,
    PJRT_Buffer_Type_F64,  PJRT_Buffer_Type_C64, PJRT_Buffer_Type_C128, PJRT_Buffer_Type_TOKEN};

}  // namespace

Target::Target(const Platform& platform, int index)
    : Platform(platform),
      index(index),
      device(client->addressable_devices()[index]),
      rank(static_cast<int>(std::ranges::find(device_ids, client->id_of(device)) -
                            device_ids.begin())) {}

pjrt::Buffer Target::upload(graph::Shape shape, const void* row_major) const {
  follow_heap();
  return client->upload(device, row_major, kBufferTypes[static_cast<size_t>(shape.dtype())],
                        shape.dims());
}

bool Target::has_room(int64_t bytes) const {
  if (bytes < kSurelyFits) return true;
  if (is_host) return can_allocate(bytes);
  const std::optional<pjrt::MemoryStats> stats = client->memory_stats(device);
  return !stats || stats->limit == 0 || bytes <= stats->limit - stats->in_use;
}

}  // namespace lockstep::runtime
