// StableHLO's division of integers truncates, where Python's rounds down.
#pragma once

#include "graph/arithmetic.h"

namespace lockstep::ops {

inline graph::Value floors_differently(const graph::Value& truncated_remainder,
                                       const graph::Value& divisor) {
  return (truncated_remainder != 0) & ((truncated_remainder < 0) ^ (divisor < 0));
}

inline graph::Value floored_quotient(const graph::Value& a, const graph::Value& b) {
  const graph::Value truncated = a / b;
  return truncated - convert(floors_differently(a - (truncated * b), b), a.dtype());
}

}  // namespace lockstep::ops
