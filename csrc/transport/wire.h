// Reliable messages to the ranks of other hosts, straight between the callers' buffers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace lockstep::transport {

// A send or a receive, which goes on by itself. Once it is destroyed it leaves its buffer alone,
// but if it was unfinished, nothing more may pass between the two ranks on that wire.
class Transfer {
 public:
  enum class Outcome : uint8_t { kDone, kInterrupted, kBroken };

  Transfer() = default;
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  virtual ~Transfer() = default;

  // Blocks. After kInterrupted it may be called again.
  virtual Outcome wait() = 0;
  // From any thread. Ends the wait that is under way, or else the next.
  virtual void interrupt() = 0;

  // Of a receive that is done.
  virtual int sender() const = 0;
  // Of a receive whose buffer started with a zero byte, and whose message does not.
  virtual bool has_begun() const = 0;
};

// Thread-safe. Between two ranks, the sends with a tag meet its receives in order, and a message
// may be shorter than its buffer. Neither call blocks, and both return null if the connection has
// ended.
class Wire {
 public:
  Wire() = default;
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  virtual ~Wire() = default;

  virtual std::unique_ptr<Transfer> send(int peer, int tag, std::span<std::byte> message) = 0;
  // `peer` may be kAnyRank.
  virtual std::unique_ptr<Transfer> receive(int peer, int tag, std::span<std::byte> buffer) = 0;
};

// There are two, so that word of a failure waits behind no data, and outlives the calls it ends.
struct Wires {
  std::unique_ptr<Wire> for_calls;
  std::unique_ptr<Wire> for_memos;
};

}  // namespace lockstep::transport
