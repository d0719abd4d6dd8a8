#include "ops/masks.h"

#include <ATen/core/Tensor.h>

#include "tensor/copies.h"

namespace lockstep::ops {

std::optional<c10::List<std::optional<at::Tensor>>> with_masks_as_places(
    const at::Tensor& indexed, const c10::List<std::optional<at::Tensor>>& indices) {
  c10::List<std::optional<at::Tensor>> places;
  bool has_mask = false;
  for (const std::optional<at::Tensor> index : indices) {
    const at::ScalarType type = index && index->defined() ? index->scalar_type() : at::kLong;
    if (!index || (type != at::kBool && type != at::kByte)) {
      places.push_back(index);
      continue;
    }
    const auto first = static_cast<int64_t>(places.size());
    if (type == at::kByte || index->dim() == 0 || first + index->dim() > indexed.dim() ||
        indexed.sizes().slice(first, index->dim()) != index->sizes())
      return std::nullopt;
    has_mask = true;
    const at::Tensor mask = index->is_cpu() ? *index : tensor::to_cpu({*index}).front();
    for (const at::Tensor& along_one_dim : mask.nonzero().unbind(1))
      places.push_back(along_one_dim);
  }
  return has_mask ? std::optional(places) : std::nullopt;
}

}  // namespace lockstep::ops
