#include "transport/transport.h"

#include "transport/algorithms.h"
#include "transport/hierarchy.h"

namespace lockstep::transport {
namespace {

// The same calls as a Hierarchy has.
struct OnOneHost {
  void all_reduce(const Reduction& how, const Stream& input, const Stream& output) {
    transport::all_reduce(rounds, how, input, output);
  }
  void broadcast(size_t root, const Stream& input, const Stream& output) {
    transport::broadcast(rounds, root, input, output);
  }
  void all_gather(const Stream& input, const Stream& output) {
    transport::all_gather(rounds, input, output);
  }
  void reduce_scatter(const Reduction& how, const Stream& input, const Stream& output) {
    transport::reduce_scatter(rounds, how, input, output);
  }
  void all_to_all(const Stream& input, const Stream& output) {
    transport::all_to_all(rounds, call, input, output);
  }

  Rounds rounds;
  const Call& call;
};

template <class Group>
void run_in(Group group, const Call& call, const Stream& input, const Stream& output) {
  const Reduction how{call.op, call.dtype, static_cast<int>(call.members.size()), call.factor};
  switch (call.kind) {
    case Kind::kAllReduce: group.all_reduce(how, input, output); return;
    case Kind::kReduceScatter: group.reduce_scatter(how, input, output); return;
    case Kind::kBroadcast:
      group.broadcast(std::ranges::find(call.members, call.peer) - call.members.begin(), input,
                      output);
      return;
    case Kind::kAllToAll: group.all_to_all(input, output); return;
    case Kind::kAllGather: group.all_gather(input, output); return;
    case Kind::kSend:
    case Kind::kReceive: break;
  }
  throw std::logic_error(call.description + " is no collective");
}

void run_collective(Lane& lane, const Call& call, const Activity& activity, const Stream& input,
                    const Stream& output) {
  if (Hierarchy::spans_hosts(lane.place(), call.members)) {
    run_in(Hierarchy(lane, call, activity), call, input, output);
  } else {
    run_in(OnOneHost{{lane, activity, call.members}, call}, call, input, output);
  }
}

}  // namespace

Transport::Transport(Placement place, Wires wires, Deadline deadline)
    : place_(std::move(place)), links_(place_, std::move(wires), deadline) {}

Transport::GuardedLane& Transport::lane_of(const Call& call) {
  const uint64_t key = call.lane_key();
  const std::scoped_lock lock(lanes_mutex_);
  return lanes_.try_emplace(key, links_, key).first->second;
}

template <class Action>
auto Transport::guarded(const Call& call, Attendance& attendance, const Action& action) {
  const Interrupt given = std::move(attendance.interrupt);
  attendance.interrupt = [&] {
    throw_if_stopped();
    if (given) given();
  };
  try {
    auto& [mutex, lane] = lane_of(call);
    const std::scoped_lock lock(mutex);
    throw_if_stopped();
    return action(lane);
  } catch (const std::exception& error) {
    fail(error.what());
    throw;
  }
}

int Transport::run(const Call& call, const Stream& input, const Stream& output,
                   Attendance attendance) {
  return guarded(call, attendance, [&](Lane& lane) {
    Deadline deadline(place_.rank, call.description, call.timeout, attendance.interrupt,
                      attendance.origin);
    if (call.kind == Kind::kReceive) return mailbox_.receive(call, output, deadline);
    if (call.kind == Kind::kSend) {
      mailbox_.send(call, input, deadline);
    } else {
      run_collective(lane, call, turns_.begin(call, attendance), input, output);
    }
    return call.peer;
  });
}

std::vector<std::string> Transport::gather_payloads(const Call& call, std::string_view payload,
                                                    Attendance attendance) {
  return guarded(call, attendance, [&](Lane& lane) {
    const Activity activity = turns_.begin(call, attendance);
    Rounds rounds(lane, activity, call.members);
    return transport::gather_payloads(rounds, payload);
  });
}

bool Transport::can_receive(const Call& call) {
  const std::unique_lock lock(lane_of(call).mutex, std::try_to_lock);
  return lock && mailbox_.is_ready(call);
}

bool Transport::is_everyone_coming(const Call& call) {
  if (call.kind == Kind::kSend || call.kind == Kind::kReceive ||
      Hierarchy::spans_hosts(place_, call.members))
    return false;
  Ranks peers = call.members;
  std::erase(peers, place_.rank);
  auto& [mutex, lane] = lane_of(call);
  const std::unique_lock lock(mutex, std::try_to_lock);
  return lock && lane.promise(peers);
}

void Transport::leave() {
  // After a failure the network itself may be the cause, and only the explanation is at stake.
  const bool clean = stop(State::kLeft, kFinished);
  if (links_.network) links_.network->await_delivery(std::chrono::seconds(clean ? 60 : 2));
}

// The first reason stands.
bool Transport::stop(State state, const std::string& reason) {
  const std::scoped_lock lock(stop_mutex_);
  if (stop_reason_) return false;
  stop_reason_ = reason;
  links_.host.announce(state, reason);
  if (links_.network) links_.network->announce(state, reason);
  return true;
}

void Transport::throw_if_stopped() {
  const std::scoped_lock lock(stop_mutex_);
  if (stop_reason_) throw Error(explain_stop(*stop_reason_));
}

}  // namespace lockstep::transport
