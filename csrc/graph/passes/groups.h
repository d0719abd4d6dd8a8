// A program whose replicas are all ranks of the job, although only one group of them runs it.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

// Gives each collective the groups of all `rank_count` ranks. The others get groups like the
// members', and if they cannot all have one of that size, nothing changes.
Function list_all_groups(const Function& function, int64_t rank_count);

}  // namespace lockstep::graph
