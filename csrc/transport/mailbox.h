// Sends and receives. Letters from one rank with one group and tag arrive in the order sent.
#pragma once

#include "transport/links.h"

namespace lockstep::transport {

class Mailbox {
 public:
  explicit Mailbox(Links& links) : links_(links) {}

  void send(const Call& call, const Stream& input, Deadline& deadline);

  // Returns the sender.
  int receive(const Call& call, const Stream& output, Deadline& deadline);

  // Whether `receive` would return or fail without waiting.
  bool is_ready(const Call& call);

 private:
  Ranks senders_of(const Call& call) const;
  std::optional<std::string> loss_of_all(const Ranks& senders);
  std::list<Letter>::iterator find(const Call& call);

  Links& links_;
  std::list<Letter> letters_;
};

}  // namespace lockstep::transport
