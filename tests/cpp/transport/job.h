// A job whose ranks are threads, on hosts that are joined by queues in memory.
#pragma once

#include <unistd.h>

#include <functional>
#include <numeric>

#include "transport/transport.h"

namespace lockstep::transport::testing {

using Numbers = std::vector<int32_t>;
// How many ranks each host has.
using Hosts = std::vector<int>;

class Switchboard {
 public:
  void send(int from, int to, Wire::Message message) {
    const std::scoped_lock lock(mutex_);
    bytes_carried_ += message.size();
    queues_[{from, to}].push_back(std::move(message));
    changed_.notify_all();
  }

  std::optional<Wire::Message> receive(int from, int to) {
    std::unique_lock lock(mutex_);
    auto& queue = queues_[{from, to}];
    changed_.wait(lock, [&] { return !queue.empty() || unplugged_[from] || unplugged_[to]; });
    if (queue.empty()) return std::nullopt;
    Wire::Message message = std::move(queue.front());
    queue.pop_front();
    return message;
  }

  void unplug(int rank) {
    const std::scoped_lock lock(mutex_);
    unplugged_[rank] = true;
    changed_.notify_all();
  }

  size_t bytes_carried() const { return bytes_carried_; }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::pair<int, int>, std::deque<Wire::Message>> queues_;
  std::map<int, bool> unplugged_;
  std::atomic<size_t> bytes_carried_{0};
};

class MemoryWire final : public Wire {
 public:
  MemoryWire(Switchboard& board, int rank) : board_(board), rank_(rank) {}

  void send(int peer, Message message) override { board_.send(rank_, peer, std::move(message)); }
  std::optional<Message> receive(int peer) override { return board_.receive(peer, rank_); }

 private:
  Switchboard& board_;
  int rank_;
};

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
};

// A rank whose `main` returns without leaving looks to the others like one that has died. Returns
// how many bytes passed between the hosts.
inline size_t run_job(const Hosts& hosts, const std::function<void(const Rank&)>& main) {
  static int jobs = 0;
  Placement common{.job = "test " + std::to_string(getpid()) + " " + std::to_string(++jobs),
                   .world_size = std::reduce(hosts.begin(), hosts.end())};
  std::vector<int> starts(hosts.size());
  std::exclusive_scan(hosts.begin(), hosts.end(), starts.begin(), 0);
  if (hosts.size() > 1) common.host_starts = starts;

  Switchboard board;
  const auto run_rank = [&](const Placement& place) {
    const std::string activity = "the start";
    const Interrupt never;
    Transport transport(
        place, hosts.size() > 1 ? std::make_unique<MemoryWire>(board, place.rank) : nullptr,
        {place.rank, activity, std::chrono::seconds(60), never});
    main({place.rank, place.world_size, transport});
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
