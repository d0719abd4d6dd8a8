// Copies to, from and within the device. Uploads and reads always copy, so the host may change its
// tensor at once.
#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::tensor {

// CPU copies of xla tensors, all computed by one cut.
std::vector<at::Tensor> to_cpu(at::TensorList tensors);

}  // namespace lockstep::tensor
