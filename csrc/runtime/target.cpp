#include "runtime/target.h"

#include <algorithm>

#include "runtime/pretence.h"

namespace lockstep::runtime {
namespace {

using enum graph::DType;
constexpr graph::DTypeTable<PJRT_Buffer_Type> kBufferTypes{
    {kBool, PJRT_Buffer_Type_PRED}, {kI8, PJRT_Buffer_Type_S8},     {kI16, PJRT_Buffer_Type_S16},
    {kI32, PJRT_Buffer_Type_S32},   {kI64, PJRT_Buffer_Type_S64},   {kU8, PJRT_Buffer_Type_U8},
    {kU16, PJRT_Buffer_Type_U16},   {kU32, PJRT_Buffer_Type_U32},   {kU64, PJRT_Buffer_Type_U64},
    {kF16, PJRT_Buffer_Type_F16},   {kBF16, PJRT_Buffer_Type_BF16}, {kF32, PJRT_Buffer_Type_F32},
    {kF64, PJRT_Buffer_Type_F64},   {kC64, PJRT_Buffer_Type_C64},   {kC128, PJRT_Buffer_Type_C128}};

bool stays_hollow(const Platform& platform, graph::Shape shape) {
  return platform.settings().pretence && pretence::is_hollow(shape);
}

int rank_of(const Platform& platform, PJRT_Device* device) {
  const std::vector<int>& ids = platform.device_ids();
  return static_cast<int>(std::ranges::find(ids, platform.client().id_of(device)) - ids.begin());
}

}  // namespace

PJRT_Buffer_Type buffer_type(graph::DType dtype) { return kBufferTypes[dtype]; }

Target::Target(const Platform& platform, int index)
    : platform(platform),
      index(index),
      device(platform.client().addressable_devices()[index]),
      rank(rank_of(platform, device)) {
  if (!platform.settings().partitions || platform.settings().pretence) return;
  for (PJRT_Device* each : platform.client().addressable_devices())
    members.push_back({rank_of(platform, each), each});
  std::ranges::sort(members, {}, &Member::rank);
}

Memory Target::upload(graph::Shape shape, const void* row_major) const {
  if (stays_hollow(platform, shape)) return Memory::hollow();
  platform.before_allocating();
  // A partitioned one waits on the host, in case it is given a tiling before it is used.
  if (!platform.evaluates() && members.empty())
    return Memory(
        platform.client().upload(device, row_major, buffer_type(shape.dtype()), shape.dims()));
  Memory memory = Memory::on_host(shape.bytes());
  std::copy_n(static_cast<const std::byte*>(row_major), shape.bytes(), memory.host_data());
  return memory;
}

Memory Target::upload(graph::Shape shape, const graph::Tiling* tiling,
                      const std::byte* row_major) const {
  if (members.empty()) return upload(shape, row_major);
  platform.before_allocating();
  return Memory(Shards::cut(*this, shape, tiling, row_major));
}

Memory Target::zeros(graph::Shape shape) const {
  if (stays_hollow(platform, shape)) return Memory::hollow();
  return upload(shape, std::vector<std::byte>(shape.bytes()).data());
}

Memory Target::copy(graph::Shape shape, const Memory& of_another_device) const {
  return platform.evaluates() ? upload(shape, of_another_device.host_data())
                              : of_another_device.copy_to(device);
}

}  // namespace lockstep::runtime
