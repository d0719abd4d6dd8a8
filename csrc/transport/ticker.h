// Gives waits for transfers a time limit, which a wire cannot have without closing.
#pragma once

#include <mutex>
#include <set>
#include <thread>

#include "transport/wire.h"

namespace lockstep::transport {

class Ticker {
 public:
  // Returns kInterrupted within kPollInterval. A null transfer is broken.
  Transfer::Outcome wait_a_while(Transfer* transfer);

 private:
  void tick(const std::stop_token& stop);

  std::mutex mutex_;
  std::set<Transfer*> awaited_;
  std::jthread thread_{[this](const std::stop_token& stop) { tick(stop); }};
};

}  // namespace lockstep::transport
