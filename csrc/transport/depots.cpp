#include "transport/depots.h"

namespace lockstep::transport {
namespace {

// It has the line before a letter's contents.
std::atomic<bool>& is_read(std::byte* depot, uint64_t place) {
  return *reinterpret_cast<std::atomic<bool>*>(depot + place);
}

}  // namespace

const std::shared_ptr<std::byte>& Depots::depot_of(int rank) {
  std::shared_ptr<std::byte>& depot = mapped_[rank];
  if (!depot) depot = area_.depot(rank);
  return depot;
}

std::optional<uint64_t> Depots::leave(const Stream& contents) {
  const uint64_t length = (2 + (contents.size() / kCacheLine)) * kCacheLine;
  std::unique_lock lock(mutex_);
  std::byte* const depot = depot_of(own_).get();
  std::erase_if(taken_, [&](const auto& letter) { return is_read(depot, letter.first).load(); });
  uint64_t place = 0;
  for (const auto& [start, end] : taken_) {
    if (start - place >= length) break;
    place = end;
  }
  if (place + length > SharedArea::kDepotBytes) return std::nullopt;
  is_read(depot, place) = false;
  taken_.emplace(place, place + length);
  lock.unlock();
  contents.read(0, {depot + place + kCacheLine, contents.size()});
  return place;
}

void Depots::fetch(int sender, uint64_t place, Letter& letter) {
  const std::scoped_lock lock(mutex_);
  const std::shared_ptr<std::byte>& depot = depot_of(sender);
  letter.contents = {depot.get() + place + kCacheLine, letter.envelope.bytes};
  letter.owner = {letter.contents.data(),
                  [depot, place](const void* /*contents*/) { is_read(depot.get(), place) = true; }};
}

}  // namespace lockstep::transport
