#include "transport/shared_area.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "transport/call.h"

namespace lockstep::transport {
namespace {

constexpr size_t kMostLanes = 8192;
using LaneKeys = std::array<std::atomic<uint64_t>, kMostLanes>;

size_t in_whole_pages(size_t bytes) {
  const auto page = static_cast<size_t>(getpagesize());
  return (bytes + page - 1) / page * page;
}

size_t header_bytes(size_t ranks) {
  return in_whole_pages(sizeof(LaneKeys) + (ranks * sizeof(RankStatus)));
}

size_t start_of_depot(size_t index, size_t ranks) {
  return header_bytes(ranks) + (index * SharedArea::kDepotBytes);
}

size_t start_of_lane(size_t index, size_t ranks) {
  return start_of_depot(ranks, ranks) + (index * LaneArea::bytes(ranks));
}

}  // namespace

// std::atomic's own wait works within one process only.
void Doorbell::ring() {
  if (!sleeping_) return;
  ++rings_;
  syscall(SYS_futex, &rings_, FUTEX_WAKE, 1);
}

void Doorbell::sleep(uint32_t rings, std::chrono::milliseconds limit) {
  const timespec timeout{.tv_nsec = std::chrono::nanoseconds(limit).count()};
  syscall(SYS_futex, &rings_, FUTEX_WAIT, rings, &timeout);
}

size_t LaneArea::bytes(size_t ranks) {
  return in_whole_pages(ranks * (sizeof(RankArea) + (ranks * sizeof(Channel))));
}

size_t SharedArea::bytes(size_t ranks) { return start_of_lane(kMostLanes, ranks); }

SharedArea::SharedArea(const Descriptor& memory, int ranks)
    : memory_(memory), header_(map_memory(memory, header_bytes(ranks))), ranks_(ranks) {}

RankStatus& SharedArea::status(int index) const {
  return reinterpret_cast<RankStatus*>(header_.get() + sizeof(LaneKeys))[index];
}

Mapping SharedArea::depot(int index) const {
  return map_memory(memory_, kDepotBytes, start_of_depot(index, ranks_));
}

LaneArea SharedArea::lane(uint64_t key) const {
  LaneKeys& keys = *reinterpret_cast<LaneKeys*>(header_.get());
  for (size_t index = 0; index < kMostLanes; ++index) {
    uint64_t found = 0;
    if (keys[index].compare_exchange_strong(found, key) || found == key)
      return {map_memory(memory_, LaneArea::bytes(ranks_), start_of_lane(index, ranks_)), ranks_};
  }
  throw Error("the ranks of this host have used more than " + std::to_string(kMostLanes) +
              " process groups. Make each group once, and use it again.");
}

}  // namespace lockstep::transport
