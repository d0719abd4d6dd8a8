// Activation checkpointing repeats a part of the forward pass so as not to keep its values. A
// compiler would merge the two, or run the repeat early, and keep them after all.
#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::tensor {

// A copy with the same strides, which the compiler cannot know to be equal to `tensor`, and cannot
// compute before the latest work that has been recorded. `tensor` must not overlap itself.
at::Tensor copy_after_latest_work(const at::Tensor& tensor);

}  // namespace lockstep::tensor
