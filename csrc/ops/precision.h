// How much of its factors a product uses. It follows the switches that PyTorch has for GPUs.
#pragma once

#include <optional>

#include "graph/arithmetic.h"

namespace lockstep::ops {

// PyTorch has a switch for each.
enum class Product : uint8_t { kMatrix, kConvolution, kRecurrence };

graph::Precision precision_of(Product kind, graph::DType factors);

// From now on float32 products of every kind have it, whatever PyTorch's switches say.
void override_precision(std::optional<graph::Precision> precision);

// As graph::dot, but 16-bit floats are summed in float32, which the result then is.
inline graph::Value wide_dot(const graph::Value& left, const graph::Value& right,
                             int64_t batch_rank, int64_t left_dim, int64_t right_dim,
                             Product kind = Product::kMatrix) {
  return dot(to_math(left), to_math(right), batch_rank, left_dim, right_dim,
             precision_of(kind, left.dtype()));
}

}  // namespace lockstep::ops
