// Loops whose bodies are written on tensors.
#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::tensor {

using Tensors = std::vector<at::Tensor>;

// As graph::loop, or with `has_condition` as graph::loop_while. The body is called once, with the
// index and then the carried tensors. It must read nothing on the host, and its indices are not
// checked.
Tensors loop(int64_t passes, const Tensors& initial,
             const std::function<Tensors(const Tensors&)>& body, bool has_condition);

}  // namespace lockstep::tensor
