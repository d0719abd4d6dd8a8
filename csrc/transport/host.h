// This rank's connection to the other ranks of its host.
#pragma once

#include "transport/link.h"
#include "transport/sockets.h"

namespace lockstep::transport {

class Host final : public Link {
 public:
  Host(const Placement& place, Deadline& deadline);

  // Waits until the peers have released the slot that is next in turn, and returns it.
  Slot& claim_slot(Deadline& deadline);

  // The bytes that `peek` shows, where they lie in the peer's slot.
  std::span<std::byte> posted_by(int peer) const;

  void post(int peer, const Parcel& parcel) override;
  void await_posts(const Ranks& peers, Deadline& deadline) override;
  Parcel peek(int peer) override;
  void release(int peer) override;
  void send(int peer, const Letter::Envelope& envelope, const Stream& contents,
            Deadline& deadline) override;
  void collect(std::list<Letter>& letters) override;
  void sleep_until_news(std::chrono::milliseconds limit) override { sockets_.sleep(limit); }
  std::optional<std::string> loss(int peer) override;
  void announce(State state, std::string_view failure) override;

  const Descriptor& shared_file() const { return sockets_.shared_file(); }
  void close_sockets() noexcept { sockets_.close_all(); }

 private:
  RankArea& area_of(int rank) const { return area_.rank(rank - place_.first_local_rank); }
  Channel& channel(int from, int to) const {
    return area_.channel(from - place_.first_local_rank, to - place_.first_local_rank);
  }
  const Channel::Message& next_message(int peer) const {
    const Channel& from_peer = channel(peer, place_.rank);
    return from_peer.messages[from_peer.released % kSlots];
  }

  template <class Arrived>
  void await(const Ranks& peers, const Arrived& has_arrived, Deadline& deadline);
  void read_sockets();

  Placement place_;
  Sockets sockets_;
  SharedArea area_;
  size_t slot_ = 0;
  // For each slot, its last readers, and how many messages each must have released to be done.
  std::array<Ranks, kSlots> readers_;
  std::array<std::vector<uint64_t>, kSlots> done_at_;
  std::list<Letter> letters_;
};

}  // namespace lockstep::transport
