// StableHLO for other runtimes: it has no argument or result that only Lockstep understands.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace lockstep::tensor {

struct Exported {
  std::string text;
  // The function's arguments after `inputs`: the other computed values that it reads.
  std::vector<at::Tensor> captured;
};

// A function from `inputs`, which have been computed, to `outputs`. Nothing is cut, and indices are
// not checked. With no outputs, it takes all that is pending.
Exported export_stablehlo(at::TensorList inputs, at::TensorList outputs);

// Compiles such a function, and runs it from CPU tensors into contiguous CPU tensors.
void run_stablehlo(const std::string& text, at::TensorList inputs, at::TensorList outputs);

}  // namespace lockstep::tensor
