// How long a rank waits for others, and what it says when they do not come.
#pragma once

#include <functional>

#include "transport/call.h"

namespace lockstep::transport {

// Called now and then during a wait. It throws to end the wait.
using Interrupt = std::function<void()>;

// A sleeping rank wakes this often to look for lost peers and interrupts.
inline constexpr std::chrono::milliseconds kPollInterval{50};

std::string explain_giving_up(int rank, const std::string& activity, const std::string& cause);

// What a caller may add to a call.
struct Attendance {
  // The user's line.
  std::string_view origin;
  Interrupt interrupt;
  // Receives the time at which all members had arrived.
  std::chrono::steady_clock::time_point* met = nullptr;
  // Whether the rank's later calls wait for this one, in whichever group they are.
  bool holds_up_rank = true;
};

// Called now and then during a wait, with the ranks that are absent. It may return a cause to give
// up.
using Lookout = std::function<std::optional<std::string>(const Ranks&)>;

// One wait. Its clock starts when it is made.
class Deadline {
 public:
  Deadline(int rank, const std::string& activity, std::chrono::milliseconds timeout,
           const Interrupt& interrupt, std::string_view origin = {},
           const Lookout* lookout = nullptr)
      : rank_(rank),
        activity_(activity),
        origin_(origin),
        timeout_(timeout),
        interrupt_(interrupt),
        lookout_(lookout) {}

  // Throws once the time is up. A long wait is reported once, so that no hang is silent. See
  // Placement::whereabouts.
  void check(const Ranks& absent, const std::string& whereabouts = {});

  // Throws an Error that names this rank and its activity, then `cause`.
  [[noreturn]] void give_up(const std::string& cause) const;

 private:
  int rank_;
  const std::string& activity_;
  std::string_view origin_;
  std::chrono::milliseconds timeout_;
  const Interrupt& interrupt_;
  const Lookout* lookout_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  bool reported_ = false;
};

}  // namespace lockstep::transport
