// The layout of the memory that the ranks of a host share. Its size does not depend on the
// messages, all zeros is its initial state, and only the parts in use take up memory.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>

#include "transport/descriptor.h"
#include "transport/prefetch.h"

namespace lockstep::transport {

// A rank fills one slot while its peers read the other. A slot fits in a core's L2 cache.
// Reading a peer's own memory with process_vm_readv is no faster, and needs the right to trace it.
inline constexpr size_t kSlotBytes = size_t{256} << 10;
inline constexpr size_t kSlotsOfExchanges = 2;
// A rank that only gives takes all in turn, so that ranks on one core seldom change places.
inline constexpr size_t kSlots = 8;

// Text of bounded length.
template <size_t kCapacity>
struct Note {
  void set(std::string_view text) { letters[text.copy(letters.data(), kCapacity - 1)] = '\0'; }
  std::string get() const { return letters.data(); }

  std::array<char, kCapacity> letters;
};

// Says which call a message belongs to.
struct Signature {
  uint64_t fingerprint;
  Note<248> text;
};

struct Slot {
  Signature signature;
  alignas(kCacheLine) std::array<std::byte, kSlotBytes> payload;
};

// Wakes a rank that sleeps while it waits for its peers.
class Doorbell {
 public:
  // Call this after the change that the owner may be waiting for.
  void ring();

  // Returns early if `is_ready()`, or if the bell rings after that was last tried.
  template <class Ready>
  void sleep_unless(const Ready& is_ready, std::chrono::milliseconds limit) {
    const uint32_t rings = rings_;
    sleeping_ = true;
    if (!is_ready()) sleep(rings, limit);
    sleeping_ = false;
  }

 private:
  void sleep(uint32_t rings, std::chrono::milliseconds limit);

  std::atomic<uint32_t> rings_;
  std::atomic<bool> sleeping_;
};

enum class State : uint8_t { kRunning, kLeft, kFailed };

struct RankStatus {
  std::atomic<State> state;
  Note<1000> failure;  // Written before the state becomes kFailed.
};

// A rank's part of a lane.
struct alignas(kCacheLine) RankArea {
  Doorbell doorbell;
  std::array<Slot, kSlots> slots;
};

// The messages from one rank to another in a lane. Two ranks see the calls that they share there in
// the same order, whatever the other members, so counting by pair needs no set-up for a group.
struct Channel {
  struct Message {
    uint32_t slot;
    uint32_t offset;
    uint32_t length;
  };

  alignas(kCacheLine) std::atomic<uint64_t> posted;
  // What `posted` will reach with no wait for anyone.
  std::atomic<uint64_t> promised;
  std::array<Message, kSlots> messages;  // Message n is at n % kSlots.
  alignas(kCacheLine) std::atomic<uint64_t> released;
};

// In these two, ranks are counted within the host.
class LaneArea {
 public:
  static size_t bytes(size_t ranks);

  LaneArea(Mapping mapping, int ranks) : mapping_(std::move(mapping)), ranks_(ranks) {}

  RankArea& rank(int index) const { return reinterpret_cast<RankArea*>(mapping_.get())[index]; }

  Channel& channel(int from, int to) const {
    return reinterpret_cast<Channel*>(&rank(ranks_))[(from * ranks_) + to];
  }

 private:
  Mapping mapping_;
  int ranks_;
};

// The keys of the lanes in use, the status of each rank, the ranks' depots, and then the lanes.
// Only what has been written takes memory.
class SharedArea {
 public:
  static constexpr size_t kDepotBytes = size_t{128} << 20;

  static size_t bytes(size_t ranks);

  // `memory` must outlive this.
  SharedArea(const Descriptor& memory, int ranks);

  RankStatus& status(int index) const;
  // See depots.h.
  Mapping depot(int index) const;
  // The first rank to ask for a key claims an area for it.
  LaneArea lane(uint64_t key) const;

 private:
  const Descriptor& memory_;
  Mapping header_;
  int ranks_;
};

}  // namespace lockstep::transport
