// Lockstep's own CPU kernels, for the float32 work that takes most of a training step. Besides
// running faster than XLA's code, a call is one node to record and nothing to compile.
//
// Each is given as operands -> results; {parameters}. Arrays are f32 and none is empty.
#pragma once

#include <string_view>

#include "pjrt/plugin.h"

namespace lockstep::kernels {

// Returns an array of any dtype in place, and does nothing.
inline constexpr const char* kIdentity = "lockstep.identity";

// left, right -> [batch..., rows, columns]; {depth, the left's strides for [batch..., rows, depth],
// the right's for [batch..., depth, columns]}. One of an operand's last two strides is 1.
inline constexpr const char* kMatmul = "lockstep.matmul";

// [..., length, width] -> [..., width]; {length, width}. The dims may be split in any way.
inline constexpr const char* kSum = "lockstep.sum";

// Images are [batch, y, x, channel], and weights [output, input, y, x]. All three take
// {stride, padding, dilation}, each for y and x.
//   input, weight -> output
inline constexpr const char* kConvolution = "lockstep.convolution";
//   output, weight -> input
inline constexpr const char* kConvolutionInputGradient = "lockstep.convolution_input_gradient";
//   output, input -> weight
inline constexpr const char* kConvolutionWeightGradient = "lockstep.convolution_weight_gradient";

// Both take {is causal, heads are inner}. Arrays are [batch, head, position, feature], with the
// middle two swapped if heads are inner. The logs of the rows' totals are [batch, head, position].
// A mask is [batch, head, query, key], in which the first three may be 1.
//   query, key, value, scale, mask? -> output, log totals
inline constexpr const char* kAttention = "lockstep.attention";
//   query, key, value, scale, grad, output, log totals, mask? -> the first three's gradients
inline constexpr const char* kAttentionBackward = "lockstep.attention_backward";

// input, weight, bias, epsilon -> output, mean, inverse deviation
inline constexpr const char* kLayerNorm = "lockstep.layer_norm";
// grad, input, mean, inverse deviation, weight -> the gradients of input, weight and bias
inline constexpr const char* kLayerNormBackward = "lockstep.layer_norm_backward";

// kSafe gives zeros for a row that is -infinity throughout.
enum class Softmax : uint8_t { kPlain, kSafe, kLog };
// Both work along the last dim, and take {the kind}.
//   input -> output
inline constexpr const char* kSoftmax = "lockstep.softmax";
//   grad, output -> the input's gradient
inline constexpr const char* kSoftmaxBackward = "lockstep.softmax_backward";

// Sequences are [step, sample, feature], and a row of gates has a block of features for each gate,
// in PyTorch's order. These two take the input's share of the gates, and activate them in place.
//   gates, the hidden weight transposed, first hidden, first cell -> gates, hiddens, cells
inline constexpr const char* kLstm = "lockstep.lstm";
//   gates, the hidden weight transposed, first hidden, the hidden bias -> gates, hiddens, and the
//   hidden's share of the last gate
inline constexpr const char* kGru = "lockstep.gru";
//   grad, the hidden weight, gates, cells, first cell, the last cell's gradient -> the gradients of
//   the gates before activation, of the first hidden and of the first cell
inline constexpr const char* kLstmBackward = "lockstep.lstm_backward";
//   grad, the hidden weight, gates, kGru's last result, the hidden before each step -> the
//   gradients of the input's share of the gates, of the first hidden, and of the hidden's share
inline constexpr const char* kGruBackward = "lockstep.gru_backward";

// These update all parameters and then each list of state in place. Their other operands are the
// gradients, and numbers that start with the gradients' sign and the weight decay added to them.
//   The state is means and powers. Then the share of a parameter that is kept, 1 - beta1, beta2,
//   1 - beta2, the corrected rate, the root of the powers' correction, and epsilon.
inline constexpr const char* kAdam = "lockstep.adam";
//   The state is velocities, if any. Then the rate, the momentum, 1 - dampening, and whether this
//   is the first step; {has momentum, is Nesterov's}.
inline constexpr const char* kSgd = "lockstep.sgd";

// `capability` is what torch.backends.cpu.get_cpu_capability returns.
void register_vectorised_kernels(const pjrt::Plugin& plugin, std::string_view capability);

// One build of simd/ each.
namespace baseline {
void register_kernels(const pjrt::Plugin& plugin);
}
namespace avx2 {
void register_kernels(const pjrt::Plugin& plugin);
}
namespace avx512 {
void register_kernels(const pjrt::Plugin& plugin);
}

}  // namespace lockstep::kernels
