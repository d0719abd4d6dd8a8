// A step's scalars reach its program as one buffer of 64-bit words.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

Shape packed_scalars_shape(size_t count);

// Returns the low bytes of each word of `packed`, as a value of the corresponding shape.
using Unpack = Values (*)(const Value& packed, std::span<const Shape> shapes);
Values unpack_by_slices(const Value& packed, std::span<const Shape> shapes);

// If `function` has scalars, appends a parameter that holds them all.
Function bind_scalars(const Function& function, Unpack unpack = unpack_by_slices);

}  // namespace lockstep::graph
