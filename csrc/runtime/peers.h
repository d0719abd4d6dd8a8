// The other replicas, as a device that runs native collectives sees them.
#pragma once

#include <map>

#include "runtime/program.h"

namespace lockstep::runtime {

class Runner;

// A plugin answers a mismatch or an absent member with a crash or a hang, so the members meet
// before each launch.
class Peers {
 public:
  Peers() = default;
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  virtual ~Peers() = default;

  // Waits for the members of the program's first collective. Returns the program to launch if all
  // came with the same one, or null if only that collective is the same. Otherwise it throws.
  virtual std::shared_ptr<const Program> meet(const std::shared_ptr<const Program>& program,
                                              Runner& runner) = 0;
  // The earliest of the programs that `meet` has returned has ended. Another thread may call this.
  virtual void part() = 0;

  // For a thread that waits for the device. It throws if the launch thread will never return.
  virtual void check_progress() = 0;

  // This replica will make no more calls.
  virtual void fail(const std::string& reason) = 0;
  virtual void leave() = 0;

  // For the launch thread. All members launch the same programs together, and so count alike.
  int next_launch_id(const graph::Ints& members) {
    const size_t first = graph::KeyHash()(members);
    return 1 + static_cast<int>((first + launch_counts_[members]++) % INT32_MAX);
  }

 private:
  std::map<graph::Ints, size_t> launch_counts_;
};

}  // namespace lockstep::runtime
