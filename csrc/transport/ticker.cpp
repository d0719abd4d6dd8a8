#include "transport/ticker.h"

#include <condition_variable>

#include "transport/deadline.h"

namespace lockstep::transport {

Transfer::Outcome Ticker::wait_a_while(Transfer* transfer) {
  if (transfer == nullptr) return Transfer::Outcome::kBroken;
  std::unique_lock lock(mutex_);
  awaited_.insert(transfer);
  lock.unlock();
  const Transfer::Outcome outcome = transfer->wait();
  lock.lock();
  awaited_.erase(transfer);
  return outcome;
}

void Ticker::tick(const std::stop_token& stop) {
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex_);
  while (!stopped.wait_for(lock, stop, kPollInterval, [&] { return stop.stop_requested(); })) {
    for (Transfer* each : awaited_) each->interrupt();
  }
}

}  // namespace lockstep::transport
