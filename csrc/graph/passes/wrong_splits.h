// Keeps from the partitioner what it would get wrong, mostly in silence:
// - Some convolutions, such as those with groups. They are split here, and only by sample.
// - Scatters of products and extremes whose terms are split unevenly. They run whole.
// - Other scatters whose list of indices is split unevenly, or beside a batch. It is kept whole.
// - A scatter of one row into a slice. A barrier parts the two.
// - Uneven indices of 64 bits. They are narrowed.
// - A gather by uneven indices. Its result stays split as they are, and moves only then.
// - The extreme of several devices' values, which may lose a NaN. That is put back.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

Function avoid_wrong_splits(const Function& function, int64_t devices);

}  // namespace lockstep::graph
