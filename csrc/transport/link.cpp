#include "transport/link.h"

#include <regex>

namespace lockstep::transport {

std::string explain_loss(int peer, State state, const std::string& failure) {
  const std::string who = name_ranks({peer});
  if (state == State::kFailed) return who + " has failed: " + failure;
  if (state == State::kLeft) {
    return who +
           " has exited without making this call. Every rank must make the same collective calls; "
           "for uneven batches, use torch.distributed.algorithms.Join.";
  }
  return who +
         " has died. See its output; if there is none, it may have been killed for lack of memory.";
}

bool passes_on_failure(const std::string& error) {
  return std::regex_search(error, std::regex(R"(: rank \d+ has failed: )"));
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
