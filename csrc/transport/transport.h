// Moves and reduces host memory among the ranks of a job.
#pragma once

#include <map>
#include <mutex>

#include "transport/turns.h"

namespace lockstep::transport {

// Thread-safe; the calls of a lane run one at a time. After any failure every later call fails too,
// here and in the ranks that wait for this one, because calls would no longer pair up.
class Transport {
 public:
  // Waits for the other ranks of this host. A job on one host needs no wires.
  Transport(Placement place, Wires wires, Deadline deadline);

  const Placement& placement() const { return place_; }
  // See Sockets::shared_file.
  int shared_file() const { return links_.host.shared_file().get(); }

  // For kReceive, returns the sender.
  int run(const Call& call, const Stream& input, const Stream& output, Attendance attendance = {});

  std::vector<std::string> gather_payloads(const Call& call, std::string_view payload,
                                           Attendance attendance = {});

  // Whether a kReceive would run at once. This never waits, and says no while its lane is busy.
  bool can_receive(const Call& call);

  // Whether a collective would wait for nobody, because every member is in it or about to be. This
  // takes only moments. Whatever the answer, the call must be this lane's next, and follow at once.
  bool is_everyone_coming(const Call& call);

  // Also ends a call that is waiting on another thread.
  void fail(const std::string& reason) { stop(State::kFailed, reason); }

  // Tells peers that this rank has finished, unless it has failed, and waits until those on other
  // hosts know.
  void leave();

  // For a forked child.
  void close_sockets() noexcept { links_.host.close_sockets(); }

 private:
  struct GuardedLane {
    GuardedLane(Links& links, uint64_t key) : lane(links, key) {}

    std::mutex mutex;
    Lane lane;
  };

  GuardedLane& lane_of(const Call& call);
  template <class Action>
  auto guarded(const Call& call, Attendance& attendance, const Action& action);
  bool stop(State state, const std::string& reason);
  void throw_if_stopped();

  const Placement place_;

  Links links_;
  Mailbox mailbox_{links_};
  Turns turns_{place_.rank, mailbox_};

  std::mutex lanes_mutex_;
  std::map<uint64_t, GuardedLane> lanes_;

  // Never held while waiting.
  std::mutex stop_mutex_;
  std::optional<std::string> stop_reason_;
};

}  // namespace lockstep::transport
