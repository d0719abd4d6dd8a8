// Keeps from the partitioner what it would get wrong, mostly in silence:
// - Products on a mesh of several axes. If it splits one dim both before and after the sum, the
//   blocks end up on the wrong devices. So the tilings of factors and result are chosen here.
// - Some convolutions, such as those with groups. They are split here, and only by sample.
// - Fourier transforms, which it gathers, and into a layout that the CPU's cannot read. They are
//   split here too.
// - A reshape of an uneven split, after which all would run whole. It keeps the split, unless it
//   drops some dims and divides that one.
// - Scatters of products and extremes whose terms are split unevenly. They run whole.
// - Other scatters whose list of indices is split unevenly, or beside a batch. It is kept whole.
// - A scatter of one row into a slice. A barrier parts the two.
// - Uneven indices of 64 bits. They are narrowed.
// - A gather whose result is split anew. That stays split as the indices are, and moves only then.
// - The extreme of several devices' values, which may lose a NaN. That is put back.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

Function avoid_wrong_splits(const Function& function, int64_t devices);

}  // namespace lockstep::graph
