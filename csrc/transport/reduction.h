// Combines the ranks' elements.
#pragma once

#include "transport/call.h"

namespace lockstep::transport {

struct Reduction {
  ReduceOp op;
  c10::ScalarType dtype;
  // What kAverage divides the sum by.
  int divisor;
};

bool can_reduce(ReduceOp op, c10::ScalarType dtype);

// Combines the sources in the order given, so that every rank gets the same bits. 16-bit floats
// are rounded once, at the end. `result` may be a source.
void reduce(const Reduction& how, std::span<const std::byte* const> sources,
            std::span<std::byte> result);

}  // namespace lockstep::transport
