// A job whose ranks are threads, on hosts that are joined by queues in memory.
#pragma once

#include <unistd.h>

#include <functional>
#include <numeric>

#include "switchboard.h"
#include "transport/transport.h"

namespace lockstep::transport::testing {

using Numbers = std::vector<int32_t>;
// How many ranks each host has.
using Hosts = std::vector<int>;

struct Rank {
  Call call(Kind kind, Ranks members = {}) const {
    if (members.empty()) {
      members.resize(size);
      std::iota(members.begin(), members.end(), 0);
    }
    return {kind, "the call", std::move(members), std::chrono::seconds(60), c10::ScalarType::Int};
  }

  Numbers run(const Call& made, Numbers input, size_t output_size) const {
    Numbers output(output_size);
    transport.run(made, Stream(std::as_writable_bytes(std::span(input))),
                  Stream(std::as_writable_bytes(std::span(output))));
    return output;
  }

  int index;
  int size;
  Transport& transport;
  Switchboard& board;
};

// A rank that unplugs itself looks to the others like one that has died. Returns how many bytes
// passed between the hosts.
inline size_t run_job(const Hosts& hosts, const std::function<void(const Rank&)>& main) {
  static int jobs = 0;
  Placement common{.job = "test " + std::to_string(getpid()) + " " + std::to_string(++jobs),
                   .world_size = std::reduce(hosts.begin(), hosts.end())};
  std::vector<int> starts(hosts.size());
  std::exclusive_scan(hosts.begin(), hosts.end(), starts.begin(), 0);
  if (hosts.size() > 1) common.host_starts = starts;
  for (const int start : common.host_starts)
    common.host_names.push_back("node" + std::to_string(start));

  Switchboard board;
  const auto run_rank = [&](const Placement& place) {
    const std::string activity = "the start";
    const Interrupt never;
    Transport transport(place, hosts.size() > 1 ? board.wires_of(place.rank) : Wires(),
                        {place.rank, activity, std::chrono::seconds(60), never});
    main({place.rank, place.world_size, transport, board});
    if (!board.is_unplugged(place.rank)) transport.leave();
    board.unplug(place.rank);
  };
  std::vector<std::jthread> threads;
  for (size_t host = 0; host < hosts.size(); ++host) {
    common.first_local_rank = starts[host];
    common.local_size = hosts[host];
    for (common.rank = starts[host]; common.is_local(common.rank); ++common.rank)
      threads.emplace_back(run_rank, common);
  }
  threads.clear();
  return board.bytes_carried();
}

}  // namespace lockstep::transport::testing
