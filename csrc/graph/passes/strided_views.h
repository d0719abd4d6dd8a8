// StableHLO has no view with any strides.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

// Makes each op::Strided a gather, which XLA fuses into its readers.
Function spell_out_strided_views(const Function& function);

}  // namespace lockstep::graph
