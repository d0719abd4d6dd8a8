// Reliable, ordered messages to the ranks of other hosts.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "transport/shared_area.h"

namespace lockstep::transport {

// Thread-safe, with one receiving thread for each peer.
class Wire {
 public:
  using Message = std::vector<std::byte>;

  // A slot, with room for what the network says about it.
  static constexpr size_t kMaxBytes = kSlotBytes + 1024;

  Wire() = default;
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  virtual ~Wire() = default;

  // Never blocks. A message to a peer whose connection has ended is dropped.
  virtual void send(int peer, Message message) = 0;

  // Blocks. Returns nothing once the connection has ended.
  virtual std::optional<Message> receive(int peer) = 0;
};

}  // namespace lockstep::transport
