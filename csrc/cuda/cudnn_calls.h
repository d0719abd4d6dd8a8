// cuDNN's fused attention, as XLA's CUDA compiler takes it. The results are as those of ops::attend
// and ops::attend_backward.
#pragma once

#include "graph/function.h"
#include "ops/attention.h"

namespace lockstep::cuda {

// `capability` is the major part of the GPU's compute capability.
bool cudnn_takes(const ops::Heads& heads, int capability);

// These two are for calls with a mask.
graph::Shape bias_shape(const ops::Heads& heads);
int64_t fewest_samples(const ops::Heads& heads);

graph::Shape log_total_shape(const ops::Heads& heads);

graph::Values cudnn_attention(const ops::Heads& heads);
graph::Values cudnn_attention_backward(const ops::Heads& heads,
                                       const ops::AttentionGradient& given);

// Splits those calls by sample and by head.
graph::Function call_cudnn_per_device(const graph::Function& function, int64_t devices);

}  // namespace lockstep::cuda
