// A way of reaching other ranks: shared memory on this host, or the network beyond it.
#pragma once

#include <list>
#include <optional>

#include "transport/deadline.h"
#include "transport/shared_area.h"
#include "transport/stream.h"

namespace lockstep::transport {

// What one rank offers to another in a round of a collective.
struct Parcel {
  const Signature* signature;
  std::span<const std::byte> bytes;
};

// A send, from its arrival until it is received.
struct Letter {
  struct Envelope {
    uint64_t group;
    int tag;
    c10::ScalarType dtype;
    uint64_t bytes;
  };

  int sender;
  Envelope envelope;
  std::span<const std::byte> contents;
  std::shared_ptr<const void> owner;  // Of the contents.
};

// Thread-safe. Peers are given by their rank in the job. Parcels travel by a Lane.
class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  // Returns as soon as the contents are copied, whether or not `peer` is receiving.
  virtual void send(int peer, const Letter::Envelope& envelope, const Stream& contents,
                    Deadline& deadline) = 0;
  // Moves the letters that have arrived to the end of `letters`.
  virtual void collect(std::list<Letter>& letters) = 0;
  virtual void sleep_until_news(std::chrono::milliseconds limit) = 0;

  // Why `peer` will make no more calls, if that is known. What it sent before stays readable.
  virtual std::optional<std::string> loss(int peer) = 0;

  // Tells the peers that this rank will make no more calls.
  virtual void announce(State state, std::string_view failure) = 0;
};

// For a peer that announced `state`, or that vanished if that is kRunning.
std::string explain_loss(int peer, State state, const std::string& failure);
// Whether an error's text only passes on what `explain_loss` said of a peer that failed.
bool passes_on_failure(const std::string& error);
// Why a rank that has left makes no more calls.
inline constexpr const char* kFinished = "this rank has finished its part in the job";
std::string explain_stop(const std::string& reason);
std::string explain_mismatch(int peer, const std::string& its_call);
std::string explain_mismatch(int sender, int64_t sent, int receiver, int64_t expected);

}  // namespace lockstep::transport
