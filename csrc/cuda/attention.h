// Attention by cuDNN, where it takes the operands and has been seen to agree with the portable
// code.
#pragma once

#include "runtime/platform.h"

namespace lockstep::cuda {

void specialise_attention(runtime::Platform& platform);

}  // namespace lockstep::cuda
