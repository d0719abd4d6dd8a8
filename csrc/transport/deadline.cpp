#include "transport/deadline.h"

#include <cstdio>
#include <sstream>
#include <utility>

namespace lockstep::transport {

std::string explain_giving_up(int rank, const std::string& activity, const std::string& cause) {
  return "rank " + std::to_string(rank) + " cannot complete " + activity + ": " + cause;
}

void Deadline::check(const Ranks& absent, const std::string& whereabouts) {
  constexpr std::chrono::seconds kReportAfter(30);
  if (interrupt_) interrupt_();
  if (lookout_ != nullptr && *lookout_) {
    if (const std::optional<std::string> cause = (*lookout_)(absent)) give_up(*cause);
  }
  const auto waited = std::chrono::steady_clock::now() - start_;
  if (waited > timeout_) {
    std::ostringstream cause;
    cause << "timed out after " << std::chrono::duration<double>(timeout_).count() << " s, because "
          << name_ranks(absent) << " did not arrive"
          << (origin_.empty() ? "" : " at the call from ") << origin_ << "." << whereabouts
          << " Look for a rank that is stuck or skips this call. If it is only "
             "slow, raise the timeout of init_process_group or LOCKSTEP_TIMEOUT.";
    give_up(cause.str());
  }
  if (waited > kReportAfter && !std::exchange(reported_, true)) {
    std::fprintf(stderr, "torch_xla: rank %d has waited %d s for %s in %s%s\n", rank_,
                 static_cast<int>(kReportAfter.count()), name_ranks(absent).c_str(),
                 activity_.c_str(),
                 (origin_.empty() ? "" : ", called from " + std::string(origin_)).c_str());
  }
}

void Deadline::give_up(const std::string& cause) const {
  throw Error(explain_giving_up(rank_, activity_, cause));
}

}  // namespace lockstep::transport
