// Sends and receives. Letters from one rank with one group and tag arrive in the order sent.
#pragma once

#include "transport/links.h"

namespace lockstep::transport {

// Thread-safe.
class Mailbox {
 public:
  explicit Mailbox(Links& links) : links_(links) {}

  void send(const Call& call, const Stream& input, Deadline& deadline);

  // Returns the sender.
  int receive(const Call& call, const Stream& output, Deadline& deadline);

  // Whether `receive` would return or fail without waiting.
  bool is_ready(const Call& call);

  // A notice needs no receive, and replaces the sender's last one.
  void notify(int peer, std::span<std::byte> notice, Deadline& deadline);
  std::optional<Letter> last_notice_from(int peer);
  // Takes in what has arrived.
  void collect();

 private:
  Ranks senders_of(const Call& call) const;
  std::optional<std::string> loss_of_all(const Ranks& senders);
  std::optional<Letter> take(const Call& call);
  // The caller holds the mutex.
  std::list<Letter>::iterator find(const Call& call);

  Links& links_;
  std::mutex mutex_;
  std::list<Letter> letters_;
  std::map<int, Letter> notices_;
};

}  // namespace lockstep::transport
