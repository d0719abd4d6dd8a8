// This rank's connection to the ranks of other hosts. Its threads do not grow with the job.
#pragma once

#include <map>

#include "transport/memos.h"
#include "transport/placement.h"

namespace lockstep::transport {

// A transfer that is part of a collective call.
struct Passage {
  int peer = 0;
  bool is_outgoing = false;
  std::unique_ptr<Transfer> transfer;
};

class Network final : public Link {
 public:
  Network(const Placement& place, Wires wires);

  // A lane has this many series of messages to each peer.
  static constexpr int kSeries = 4;
  Passage start_send(int peer, uint64_t lane, int series, std::span<std::byte> message);
  Passage start_receive(int peer, uint64_t lane, int series, std::span<std::byte> buffer);
  // `find_absent` lists the peers that the call still needs, this passage's among them. If the wait
  // is long and some of the `circle` show no sign of life, those are blamed instead.
  void await(const Passage& passage, const std::function<Ranks()>& find_absent, const Ranks& circle,
             Deadline& deadline);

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
  using Clock = std::chrono::steady_clock;
  struct Peer {
    std::optional<std::string> loss;
    Clock::time_point lost_at;
    // Transfers of calls. The last is known once the peer has left.
    uint64_t sent = 0;
    uint64_t received = 0;
    uint64_t promised = 0;
    bool is_owed_acknowledgement = false;
    bool needs_nothing = false;
    Clock::time_point last_asked;
    std::optional<Clock::time_point> unanswered_since;
  };

  void hear(int sender, Memo memo);
  // The caller of these holds the mutex.
  void note_loss(int rank, State state, const std::string& failure = {});
  void acknowledge_if_due(int rank);
  void ask_for_sign_of_life(int rank);
  Ranks silent_among(const Ranks& circle);

  const Placement& place_;
  std::unique_ptr<Wire> calls_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int, Peer> peers_;
  std::list<Letter> letters_;
  bool has_announced_ = false;
  Ticker ticker_;
  Memos memos_;
};

}  // namespace lockstep::transport
