#pragma once

namespace lockstep::tensor {

// Lets CPU tensors be pinned with no GPU. Call it once.
void offer_pinned_memory();

}  // namespace lockstep::tensor
