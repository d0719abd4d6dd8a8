// The partitioner cannot split a kernel's call, and would gather its operands to run it whole on
// every device. So each call is made on the devices' own tiles.
#pragma once

#include "graph/passes/factors.h"

namespace lockstep::graph {

struct Kernels {
  CallFactors factors;
  // Does the work of a call on arrays of other sizes.
  Values (*remake)(const Node& node, Values operands, std::span<const Shape> shapes);
  // Which nodes `remake` takes besides calls.
  bool (*also_takes)(const Node& node) = nullptr;
  // How many parameters a call updates element by element, or 0. Such a call takes lists of that
  // length, and then numbers. It returns all the lists but the last, which has the gradients.
  size_t (*updated_count)(const Node& node) = nullptr;
};

Function call_per_device(const Function& function, int64_t devices, const Kernels& kernels);

}  // namespace lockstep::graph
