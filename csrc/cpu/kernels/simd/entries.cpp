#include "cpu/kernels/simd/entries.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

template <void (*kernel)(const FloatCall&)>
void run(const Call& call) {
  kernel(FloatCall{call});
}

}  // namespace

void FloatCall::run(int64_t count, bool in_parallel,
                    const std::function<void(int64_t)>& task) const {
  if (in_parallel) {
    caller.parallel_for(count, task);
  } else {
    for (int64_t index = 0; index < count; ++index) task(index);
  }
}

std::span<const Entry> entries() {
  static constexpr Entry kEntries[]{
      {kMatmul, run<matmul>},
      {kAddMatmul, run<add_matmul>},
      {kThinMatmul, run<thin_matmul>},
#if LOCKSTEP_LANES == 16
      {kMatmulBFloat16, run<matmul_bfloat16>},
      {kConvolutionBFloat16, run<convolution_bfloat16>},
      {kConvolutionInputGradientBFloat16, run<convolution_input_gradient_bfloat16>},
      {kConvolutionWeightGradientBFloat16, run<convolution_weight_gradient_bfloat16>},
#endif
      {kGroupedMatmul, run<grouped_matmul>},
      {kSum, run<sum>},
      {kUniform, run<uniform>},
      {kConvolution, run<convolution>},
      {kConvolutionInputGradient, run<convolution_input_gradient>},
      {kConvolutionWeightGradient, run<convolution_weight_gradient>},
      {kDepthwise, run<depthwise>},
      {kDepthwiseInputGradient, run<depthwise_input_gradient>},
      {kDepthwiseWeightGradient, run<depthwise_weight_gradient>},
      {kNarrowGroups, run<narrow_groups>},
      {kNarrowGroupsInputGradient, run<narrow_groups_input_gradient>},
      {kNarrowGroupsWeightGradient, run<narrow_groups_weight_gradient>},
      {kWideGroups, run<wide_groups>},
      {kWideGroupsInputGradient, run<wide_groups_input_gradient>},
      {kWideGroupsWeightGradient, run<wide_groups_weight_gradient>},
      {kMaxPool, run<max_pool>},
      {kMaxPoolBackward, run<max_pool_backward>},
      {kResample, run<resample>},
      {kAttention, run<attention>},
      {kAttentionBackward, run<attention_backward>},
      {kLayerNorm, run<layer_norm>},
      {kLayerNormBackward, run<layer_norm_backward>},
      {kChannelMoments, run<channel_moments>},
      {kChannelGradientSums, run<channel_gradient_sums>},
      {kSoftmax, run<softmax>},
      {kSoftmaxBackward, run<softmax_backward>},
      {kTopK, run<top_k>},
      {kLstm, run<lstm>},
      {kLstmBackward, run<lstm_backward>},
      {kGru, run<gru>},
      {kGruBackward, run<gru_backward>},
      {kRnn, run<rnn>},
      {kRnnBackward, run<rnn_backward>},
      {kAdam, run<adam>},
      {kSgd, run<sgd>},
  };
  return kEntries;
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
