// Messages between hosts that need no receive: letters, announcements and signs of life. One thread
// takes them from all peers, so a peer's failure is heard whichever call this rank is in.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>

#include "transport/link.h"
#include "transport/ticker.h"

namespace lockstep::transport {

struct Memo {
  enum class Kind : uint8_t { kLetter, kAnnouncement, kAcknowledgement, kQuestion, kAnswer };
  struct Header {
    Kind kind;
    // These two are an announcement's: how many transfers of calls its sender has completed to us.
    State state;
    uint64_t transfers;
    Letter::Envelope envelope;
  };

  Header header;
  std::vector<std::byte> body;
};

// Thread-safe. The memos of one peer arrive in order.
class Memos {
 public:
  using Listener = std::function<void(int sender, Memo)>;

  Memos(std::unique_ptr<Wire> wire, Ticker& ticker, Listener listener);

  // Never blocks. Returns false if the connection has ended.
  bool send(int peer, Memo memo);
  bool has_sent_all();

 private:
  struct Frame;
  struct Outgoing {
    std::vector<std::byte> bytes;
    std::unique_ptr<Transfer> transfer;
  };

  bool start_send(int peer, int tag, std::vector<std::byte> bytes);
  bool finish(Transfer* transfer, const std::stop_token& stop);
  void listen(const std::stop_token& stop);
  void free_what_is_sent(const std::stop_token& stop);

  std::unique_ptr<Wire> wire_;
  Ticker& ticker_;
  Listener listener_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Outgoing> outgoing_;
  std::jthread freeing_{[this](const std::stop_token& stop) { free_what_is_sent(stop); }};
  std::jthread listening_{[this](const std::stop_token& stop) { listen(stop); }};
};

}  // namespace lockstep::transport
