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

size_t SharedArea::bytes(size_t ranks) {
  return header_bytes(ranks) + (kMostLanes * LaneArea::bytes(ranks));
}

SharedArea::SharedArea(const Descriptor& memory, int ranks)
    : memory_(memory), header_(map_memory(memory, header_bytes(ranks))), ranks_(ranks) {}

RankStatus& SharedArea::status(int index) const {
  return reinterpret_cast<RankStatus*>(header_.get() + sizeof(LaneKeys))[index];
}

LaneArea SharedArea::lane(uint64_t key) const {
  LaneKeys& keys = *reinterpret_cast<LaneKeys*>(header_.get());
  const size_t bytes = LaneArea::bytes(ranks_);
  for (size_t index = 0; index < kMostLanes; ++index) {
    uint64_t found = 0;
    if (keys[index].compare_exchange_strong(found, key) || found == key)
      return {map_memory(memory_, bytes, header_bytes(ranks_) + (index * bytes)), ranks_};
  }
  throw Error("the ranks of this host have used more than " + std::to_string(kMostLanes) +
              " process groups. Make each group once, and use it again.");
}

}  // namespace lockstep::transport
