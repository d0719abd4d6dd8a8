// This rank's connection to the other ranks of its host.
#pragma once

#include "transport/depots.h"
#include "transport/link.h"
#include "transport/sockets.h"

namespace lockstep::transport {

class Host final : public Link {
 public:
  Host(const Placement& place, Deadline& deadline);

  LaneArea lane_area(uint64_t key) const { return area_.lane(key); }
  // Takes in the letters that have arrived, and so learns which peers have gone.
  void read_sockets();

  void send(int peer, const Letter::Envelope& envelope, const Stream& contents,
            Deadline& deadline) override;
  void collect(std::list<Letter>& letters) override;
  void sleep_until_news(std::chrono::milliseconds limit) override { sockets_.sleep(limit); }
  std::optional<std::string> loss(int peer) override;
  void announce(State state, std::string_view failure) override;

  const Descriptor& shared_file() const { return sockets_.shared_file(); }
  void close_sockets() noexcept { sockets_.close_all(); }

 private:
  Packet pack(const Letter::Envelope& envelope, const Stream& contents);
  Letter unpack(int sender, Packet packet);
  RankStatus& status_of(int rank) const { return area_.status(rank - place_.first_local_rank); }

  Placement place_;
  Sockets sockets_;
  SharedArea area_;
  Depots depots_{area_, place_.rank - place_.first_local_rank};
  std::mutex letters_mutex_;
  std::list<Letter> letters_;
};

}  // namespace lockstep::transport
