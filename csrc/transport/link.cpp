#include "transport/link.h"

namespace lockstep::transport {

constexpr const char* kHasFailed = " has failed: ";

std::string explain_loss(int peer, State state, const std::string& failure) {
  const std::string who = name_ranks({peer});
  if (state == State::kFailed) return who + kHasFailed + failure;
  if (state == State::kLeft) {
    return who +
           " has exited without making this call. Every rank must make the same collective calls; "
           "for uneven batches, use torch.distributed.algorithms.Join.";
  }
  return who +
         " has died. See its output; if there is none, it may have been killed for lack of memory.";
}

bool passes_on_failure(const std::string& error) {
  const size_t found = error.find(kHasFailed);
  const std::string before = error.substr(0, found);
  return found != std::string::npos &&
         before.substr(0, before.find_last_not_of("0123456789") + 1).ends_with(": rank ");
}

std::string explain_stop(const std::string& reason) {
  return "collectives are over for this job, because " + reason;
}

std::string explain_mismatch(int peer, const std::string& its_call) {
  return "the ranks disagree, for " + name_ranks({peer}) + " is in " + its_call +
         ". Every rank must make the same calls in the same order, with equal shapes and dtypes.";
}

std::string explain_mismatch(int sender, int64_t sent, int receiver, int64_t expected) {
  return "the ranks disagree, for " + name_ranks({sender}) + " sends " + std::to_string(sent) +
         " bytes to " + name_ranks({receiver}) + ", which expects " + std::to_string(expected) +
         ". Make their sizes match.";
}

}  // namespace lockstep::transport
