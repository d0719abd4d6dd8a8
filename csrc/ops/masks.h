// Masks among a call's indices, as the places where they are true.
#pragma once

#include <ATen/core/ivalue.h>

namespace lockstep::ops {

// Reads each on the host. Nothing, if there is no mask or one that eager would complain of.
std::optional<c10::List<std::optional<at::Tensor>>> with_masks_as_places(
    const at::Tensor& indexed, const c10::List<std::optional<at::Tensor>>& indices);

}  // namespace lockstep::ops
