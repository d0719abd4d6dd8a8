// A lane's parcels to and from one rank of another host.
#pragma once

#include "transport/network.h"

namespace lockstep::transport {

class FarChannel {
 public:
  FarChannel(Network& network, uint64_t lane, int peer);

  void post(const Parcel& parcel);
  // Valid from when `incoming` is done until `release`.
  Parcel peek() const;
  void release();

  const Passage& incoming() const { return incoming_; }
  const Passage& outgoing() const { return outgoing_; }

 private:
  struct Packet {
    // For Transfer::has_begun.
    bool is_filled;
    uint64_t length;
    Slot slot;
  };

  Network& network_;
  uint64_t lane_;
  int peer_;
  // Only the pages in use take up memory.
  std::unique_ptr<Packet> inbox_ = std::make_unique_for_overwrite<Packet>();
  std::unique_ptr<Packet> outbox_ = std::make_unique_for_overwrite<Packet>();
  Passage incoming_;
  Passage outgoing_;
};

}  // namespace lockstep::transport
