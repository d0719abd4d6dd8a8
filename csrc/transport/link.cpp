#include "transport/link.h"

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

}  // namespace lockstep::transport
