// The `xla` backend of torch.distributed.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include "transport/call.h"

namespace c10d {
class Backend;
}

namespace lockstep::collectives {

// Making one takes no communication. `position` is this rank's place among `members`. For
// `group`, see Call::group.
c10::intrusive_ptr<c10d::Backend> make_backend(transport::Ranks members, int position, int group,
                                               std::chrono::milliseconds timeout);

}  // namespace lockstep::collectives
