#pragma once

#include <ATen/core/Tensor.h>

#include "graph/node.h"

namespace lockstep::ops {

// By hooks::grouped_product, or else empty.
graph::Value grouped_product(const at::Tensor& a, const at::Tensor& b, const at::Tensor& ends);

}  // namespace lockstep::ops
