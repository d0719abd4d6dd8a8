// Numbers the calls of each group, and finds ranks that take their groups in different orders.
//
// Two such ranks wait for each other in different lanes, where neither sees the other's signature.
// So one that has waited for a while tells the absent ranks which call holds it up.
#pragma once

#include "transport/mailbox.h"
#include "transport/rounds.h"

namespace lockstep::transport {

// Thread-safe.
class Turns {
 public:
  Turns(int rank, Mailbox& mailbox) : rank_(rank), mailbox_(mailbox) {}

  // Both arguments must outlive the result.
  Activity begin(const Call& call, const Attendance& attendance);

 private:
  struct Notice;

  std::optional<std::string> find_standoff(int absent_peer);

  int rank_;
  Mailbox& mailbox_;
  std::mutex mutex_;
  // By the group's key.
  std::map<uint64_t, uint64_t> calls_begun_;
  std::chrono::steady_clock::time_point last_collected_;
};

}  // namespace lockstep::transport
