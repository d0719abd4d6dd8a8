// Convolution in plain StableHLO. Images are [batch, channel, space...], and a weight is
// [output channel, input channel of its group, space...].
#pragma once

#include "graph/node.h"

namespace lockstep::graph {

struct Window {
  Ints stride;
  Ints padding;
  Ints dilation;
  int64_t groups = 1;
};

// The operands are (input, weight), (output, weight) or (output, input). `dims` are the result's.
Value convolve(Unknown unknown, const Value& first, const Value& second, const Window& window,
               IntSpan dims, Precision precision = Precision::kFull);

}  // namespace lockstep::graph
