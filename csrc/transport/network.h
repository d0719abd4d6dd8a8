// This rank's connection to the ranks of other hosts.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "transport/link.h"
#include "transport/placement.h"
#include "transport/wire.h"

namespace lockstep::transport {

// A thread for each peer takes whatever arrives. A send therefore never waits for a receive, and
// a peer's failure is heard whichever call this rank is in.
class Network final : public Link {
 public:
  Network(const Placement& place, std::unique_ptr<Wire> wire);
  // Waits until every connection has ended.
  ~Network() override = default;

  // As a Lane's, for the one with that key.
  void post(uint64_t lane, int peer, const Parcel& parcel);
  void await_posts(uint64_t lane, const Ranks& peers, Deadline& deadline);
  Parcel peek(uint64_t lane, int peer);
  void release(uint64_t lane, int peer);

  void send(int peer, const Letter::Envelope& envelope, const Stream& contents,
            Deadline& deadline) override;
  void collect(std::list<Letter>& letters) override;
  void sleep_until_news(std::chrono::milliseconds limit) override;
  std::optional<std::string> loss(int peer) override;
  void announce(State state, std::string_view failure) override;

  // Waits until every peer has all that this rank sent up to its announcement, or has gone. What
  // is still on its way when a process ends may be lost.
  void await_delivery(std::chrono::milliseconds limit);

 private:
  struct Header;
  struct Arrival {
    Signature signature;
    Wire::Message message;
  };
  struct Peer {
    // By lane.
    std::map<uint64_t, std::deque<Arrival>> parcels;
    std::optional<std::string> loss;
    bool needs_nothing = false;
  };

  void transmit(int peer, const Header& header, const Stream& body, size_t offset, size_t length);
  void listen(int peer);
  template <class Change>
  void publish(const Change& change);

  std::unique_ptr<Wire> wire_;
  // Keeps the parts of a letter together.
  std::mutex sending_mutex_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int, Peer> peers_;
  std::list<Letter> letters_;
  std::vector<std::jthread> listeners_;
};

}  // namespace lockstep::transport
