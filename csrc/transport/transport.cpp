#include "transport/transport.h"

#include "transport/algorithms.h"
#include "transport/hierarchy.h"

namespace lockstep::transport {

Transport::Transport(Placement place, std::unique_ptr<Wire> wire, Deadline deadline)
    : place_(std::move(place)), links_(place_, std::move(wire), deadline) {}

template <class Action>
auto Transport::guarded(Attendance& attendance, const Action& action) {
  const Interrupt given = std::move(attendance.interrupt);
  attendance.interrupt = [&] {
    throw_if_stopped();
    if (given) given();
  };
  const std::scoped_lock lock(call_mutex_);
  throw_if_stopped();
  try {
    return action();
  } catch (const std::exception& error) {
    fail(error.what());
    throw;
  }
}

int Transport::run(const Call& call, const Stream& input, const Stream& output,
                   Attendance attendance) {
  return guarded(attendance, [&] {
    Deadline deadline(place_.rank, call.description, call.timeout, attendance.interrupt,
                      attendance.origin);
    if (call.kind == Kind::kReceive) return mailbox_.receive(call, output, deadline);
    if (call.kind == Kind::kSend) {
      mailbox_.send(call, input, deadline);
    } else {
      run_collective(call, start(call, attendance), input, output);
    }
    return call.peer;
  });
}

void Transport::run_collective(const Call& call, const Activity& activity, const Stream& input,
                               const Stream& output) {
  const Reduction how{call.op, call.dtype, static_cast<int>(call.members.size())};
  const Hierarchy hierarchy(links_, call.members);
  Rounds rounds(links_, activity, call.members);
  if (call.kind == Kind::kAllReduce && hierarchy.saves_traffic()) {
    hierarchy.all_reduce(activity, how, input, output);
  } else if (call.kind == Kind::kAllReduce) {
    all_reduce(rounds, how, input, output);
  } else if (call.kind == Kind::kReduceScatter && hierarchy.saves_traffic()) {
    hierarchy.reduce_scatter(activity, how, input, output);
  } else if (call.kind == Kind::kReduceScatter) {
    reduce_scatter(rounds, how, input, output);
  } else if (call.kind == Kind::kBroadcast) {
    broadcast(rounds, std::ranges::find(call.members, call.peer) - call.members.begin(), input,
              output);
  } else if (call.kind == Kind::kAllToAll) {
    all_to_all(rounds, call, input, output);
  } else {
    all_gather(rounds, input, output);
  }
}

std::vector<std::string> Transport::gather_payloads(const Call& call, std::string_view payload,
                                                    Attendance attendance) {
  return guarded(attendance, [&] {
    const Activity activity = start(call, attendance);
    Rounds rounds(links_, activity, call.members);
    return transport::gather_payloads(rounds, payload);
  });
}

bool Transport::can_receive(const Call& call) {
  const std::unique_lock lock(call_mutex_, std::try_to_lock);
  return lock && mailbox_.is_ready(call);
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
