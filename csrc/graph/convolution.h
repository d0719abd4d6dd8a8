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

// Which of a convolution's three arrays is computed from the other two.
enum class Unknown : uint8_t { kOutput, kInput, kWeight };

// The operands are (input, weight), (output, weight) or (output, input). `dims` are the result's.
Value convolve(Unknown unknown, const Value& first, const Value& second, const Window& window,
               IntSpan dims);

// The StableHLO attributes of a kConvolution node.
std::string convolution_attributes(const Node& node);

}  // namespace lockstep::graph
