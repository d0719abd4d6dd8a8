// A rank's place in its job.
#pragma once

#include <string>
#include <vector>

namespace lockstep::transport {

// The ranks of a host are consecutive.
struct Placement {
  bool is_local(int other) const {
    return other >= first_local_rank && other < first_local_rank + local_size;
  }
  size_t host_of(int other) const;
  // A sentence that names the hosts of those ranks.
  std::string whereabouts(const std::vector<int>& ranks) const;

  // The same in all ranks of a job, and different for two jobs on one host.
  std::string job;
  int rank = 0;
  int world_size = 1;
  int first_local_rank = 0;
  int local_size = 1;
  // For a job on several hosts, the first rank and the name of each, in order.
  std::vector<int> host_starts;
  std::vector<std::string> host_names;
};

}  // namespace lockstep::transport
