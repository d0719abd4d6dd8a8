#include "transport/crossings.h"

namespace lockstep::transport {

std::span<std::byte> Crossings::add(const Stream& part) {
  Crossing& crossing = crossings_.emplace_back(Crossing{part});
  if (!part.only_buffer().empty()) return part.only_buffer();
  crossing.copy = std::make_unique_for_overwrite<std::byte[]>(part.size());
  return {crossing.copy.get(), part.size()};
}

void Crossings::send(int peer, const Stream& part) {
  if (part.size() == 0) return;
  const std::span<std::byte> message = add(part);
  if (crossings_.back().copy) part.read(0, message);
  crossings_.back().passage = lane_.network().start_send(peer, lane_.key(), series_, message);
}

void Crossings::receive(int peer, const Stream& part) {
  if (part.size() == 0) return;
  const std::span<std::byte> buffer = add(part);
  crossings_.back().passage = lane_.network().start_receive(peer, lane_.key(), series_, buffer);
}

void Crossings::finish(const Activity& activity, const Ranks& circle) {
  for (const auto& [part, copy, passage] : crossings_) {
    Deadline deadline = activity.deadline(lane_.place().rank);
    lane_.network().await(passage, [peer = passage.peer] { return Ranks{peer}; }, circle, deadline);
    if (copy && !passage.is_outgoing) part.write(0, {copy.get(), part.size()});
  }
  crossings_.clear();
}

}  // namespace lockstep::transport
