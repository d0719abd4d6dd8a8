// Parts of a call's data on their way between hosts, from and into the caller's own memory where
// that is contiguous.
#pragma once

#include "transport/rounds.h"

namespace lockstep::transport {

class Crossings {
 public:
  // Two ranks must start those of one `series`, from 1 on, in the same order.
  Crossings(Lane& lane, int series) : lane_(lane), series_(series) {}

  void send(int peer, const Stream& part);
  void receive(int peer, const Stream& part);
  // Waits for all. For `circle`, see Network::await.
  void finish(const Activity& activity, const Ranks& circle);

 private:
  struct Crossing {
    Stream part;
    // Null if the part is one buffer. It must outlive the passage.
    std::unique_ptr<std::byte[]> copy;
    Passage passage;
  };

  std::span<std::byte> add(const Stream& part);

  Lane& lane_;
  int series_;
  std::vector<Crossing> crossings_;
};

}  // namespace lockstep::transport
