// Where each rank of a host leaves its long letters for their receivers. New memory for each would
// cost more in page faults than the copies do, so a letter takes the first place that is free
// again.
#pragma once

#include <map>
#include <mutex>

#include "transport/link.h"

namespace lockstep::transport {

// Thread-safe. Ranks are given by their index on the host.
class Depots {
 public:
  // `area` must outlive this.
  Depots(const SharedArea& area, int own) : area_(area), own_(own) {}

  // Returns the place of the copy, or nothing if there is no room.
  std::optional<uint64_t> leave(const Stream& contents);
  // Gives the letter its contents. Their place is free once it has let go of them.
  void fetch(int sender, uint64_t place, Letter& letter);

 private:
  // Under the mutex.
  const std::shared_ptr<std::byte>& depot_of(int rank);

  const SharedArea& area_;
  const int own_;
  std::mutex mutex_;
  std::map<int, std::shared_ptr<std::byte>> mapped_;
  // The ends of this rank's letters that may be unread, by their places.
  std::map<uint64_t, uint64_t> taken_;
};

}  // namespace lockstep::transport
