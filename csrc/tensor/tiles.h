// The tilings of tensors, where programs are partitioned.
#pragma once

#include <ATen/core/Tensor.h>

#include "graph/tiling.h"

namespace lockstep::tensor {

// Null if it has none, or is pending and was given none.
const graph::Tiling* tiling_of(const at::Tensor& tensor);

// Whether each device has a value of its own, even if that is pending.
bool is_manual(const at::Tensor& tensor);

// Gives the tensor a tiling in place, which later writes keep. Stored data that was given another
// is refused.
void mark(const at::Tensor& tensor, const graph::Tiling* tiling);
// Makes its storage whole on each device, and free to take any tiling.
void clear_marks(const at::Tensor& tensor);

// Computes the tensor. Returns its tiling, and a padded CPU copy of each of this process's tiles.
std::pair<const graph::Tiling*, std::vector<at::Tensor>> download_tiles(const at::Tensor& tensor);
// Replaces its contents with such tiles.
void upload_tiles(const at::Tensor& tensor, const graph::Tiling* tiling,
                  const std::vector<at::Tensor>& tiles);

}  // namespace lockstep::tensor
