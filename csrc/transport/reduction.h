// Combines the ranks' elements.
#pragma once

#include "transport/call.h"
#include "transport/stream.h"

namespace lockstep::transport {

struct Reduction {
  ReduceOp op;
  c10::ScalarType dtype;
  // What kAverage divides the sum by.
  int divisor;
  // See Call.
  std::optional<float> factor;
};

bool can_reduce(ReduceOp op, c10::ScalarType dtype);

// Applies the factor, if there is one, to that range. An all-reduce does so just before it takes
// the range, which then comes from memory once.
void premultiply(const Reduction& how, const Stream& input, size_t offset, size_t length);

// Combines the sources in the order given, so that every rank gets the same bits. 16-bit floats
// are rounded once, at the end. `result` may be a source.
void reduce(const Reduction& how, std::span<const std::byte* const> sources,
            std::span<std::byte> result);

}  // namespace lockstep::transport
