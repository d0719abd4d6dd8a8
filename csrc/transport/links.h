// The link to each rank of the job.
#pragma once

#include "transport/host.h"
#include "transport/network.h"

namespace lockstep::transport {

struct Links {
  Links(const Placement& place, Wires wires, Deadline& deadline)
      : place(place),
        host(place, deadline),
        network(wires.for_calls ? std::make_unique<Network>(place, std::move(wires)) : nullptr) {}

  Link& to(int peer) { return place.is_local(peer) ? static_cast<Link&>(host) : *network; }

  const Placement& place;
  Host host;
  // Null for a job on one host.
  std::unique_ptr<Network> network;
};

}  // namespace lockstep::transport
