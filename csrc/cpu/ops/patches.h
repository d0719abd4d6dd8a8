// Where a convolution's windows cut an image into large patches, those can count as the channels of
// a smaller image. A vision transformer's first does so, as does one that spans a word's embedding.
#pragma once

#include "graph/convolution.h"

namespace lockstep::cpu {

using Convolve = graph::Value (*)(graph::Unknown, const graph::Value&, const graph::Value&,
                                  const graph::Window&, graph::IntSpan);

// As graph::convolve, by `convolve` on that image. Nothing for a convolution of another kind, or of
// so many channels that it is fast as it is.
graph::Value convolve_patches(graph::Unknown unknown, const graph::Value& first,
                              const graph::Value& second, const graph::Window& window,
                              graph::IntSpan dims, Convolve convolve);

}  // namespace lockstep::cpu
