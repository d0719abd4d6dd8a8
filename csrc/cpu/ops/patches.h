// A convolution whose windows cut an image into large patches, as a vision transformer's first
// does, is a pointwise one over pixels that each hold a patch.
#pragma once

#include "graph/convolution.h"

namespace lockstep::cpu {

using Convolve = graph::Value (*)(graph::Unknown, const graph::Value&, const graph::Value&,
                                  const graph::Window&, graph::IntSpan);

// As graph::convolve, by `pointwise`. Nothing for a convolution of another kind, or of so many
// channels that it is fast as it is.
graph::Value convolve_patches(graph::Unknown unknown, const graph::Value& first,
                              const graph::Value& second, const graph::Window& window,
                              graph::IntSpan dims, Convolve pointwise);

}  // namespace lockstep::cpu
