#include "kernels/simd/entries.h"

#include "kernels/vectorised.h"

namespace lockstep::kernels::LOCKSTEP_ISA {
namespace {

template <void (*kernel)(const Call&)>
void run(const pjrt::HostCall& call) {
  kernel(Call(call));
}

}  // namespace

void register_kernels(const pjrt::Plugin& plugin) {
  using pjrt::register_kernel;
  register_kernel<run<matmul>>(plugin, kMatmul);
  register_kernel<run<sum>>(plugin, kSum);
  register_kernel<run<convolution>>(plugin, kConvolution);
  register_kernel<run<convolution_input_gradient>>(plugin, kConvolutionInputGradient);
  register_kernel<run<convolution_weight_gradient>>(plugin, kConvolutionWeightGradient);
  register_kernel<run<attention>>(plugin, kAttention);
  register_kernel<run<attention_backward>>(plugin, kAttentionBackward);
  register_kernel<run<layer_norm>>(plugin, kLayerNorm);
  register_kernel<run<layer_norm_backward>>(plugin, kLayerNormBackward);
  register_kernel<run<softmax>>(plugin, kSoftmax);
  register_kernel<run<softmax_backward>>(plugin, kSoftmaxBackward);
  register_kernel<run<lstm>>(plugin, kLstm);
  register_kernel<run<lstm_backward>>(plugin, kLstmBackward);
  register_kernel<run<gru>>(plugin, kGru);
  register_kernel<run<gru_backward>>(plugin, kGruBackward);
  register_kernel<run<adam>>(plugin, kAdam);
  register_kernel<run<sgd>>(plugin, kSgd);
}

}  // namespace lockstep::kernels::LOCKSTEP_ISA
