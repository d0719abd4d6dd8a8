#include "cpu/kernels/simd/entries.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

template <void (*kernel)(const FloatCall&)>
void run(const Call& call) {
  kernel(FloatCall{call});
}

}  // namespace

std::span<const Entry> entries() {
  static constexpr Entry kEntries[]{
      {kMatmul, run<matmul>},
#if LOCKSTEP_LANES == 16
      {kMatmulBFloat16, run<matmul_bfloat16>},
#endif
      {kSum, run<sum>},
      {kUniform, run<uniform>},
      {kConvolution, run<convolution>},
      {kConvolutionInputGradient, run<convolution_input_gradient>},
      {kConvolutionWeightGradient, run<convolution_weight_gradient>},
      {kDepthwise, run<depthwise>},
      {kDepthwiseInputGradient, run<depthwise_input_gradient>},
      {kDepthwiseWeightGradient, run<depthwise_weight_gradient>},
      {kAttention, run<attention>},
      {kAttentionBackward, run<attention_backward>},
      {kLayerNorm, run<layer_norm>},
      {kLayerNormBackward, run<layer_norm_backward>},
      {kChannelMoments, run<channel_moments>},
      {kChannelGradientSums, run<channel_gradient_sums>},
      {kSoftmax, run<softmax>},
      {kSoftmaxBackward, run<softmax_backward>},
      {kLstm, run<lstm>},
      {kLstmBackward, run<lstm_backward>},
      {kGru, run<gru>},
      {kGruBackward, run<gru_backward>},
      {kAdam, run<adam>},
      {kSgd, run<sgd>},
  };
  return kEntries;
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
