// cuDNN takes a mask as 16-bit numbers for all the samples of a call, which for long rows outweigh
// everything else. A loop then gives it a few samples at a time.
#pragma once

#include "ops/attention.h"

namespace lockstep::cuda {

// A divisor of the batch's size.
int64_t samples_per_turn(const ops::Heads& heads);

// As cudnn_attention and cudnn_attention_backward.
graph::Values attention_in_turns(const ops::Heads& heads, int64_t per_turn);
graph::Values attention_backward_in_turns(const ops::Heads& heads, int64_t per_turn,
                                          const ops::AttentionGradient& given);

}  // namespace lockstep::cuda
