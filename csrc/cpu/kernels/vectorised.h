// Lockstep's own CPU kernels, for the float32 work that takes most of a training step. Besides
// running faster than XLA's code, a call is one node to record and nothing to compile.
//
// Each is given as operands -> results, with a struct for its parameters if it has any. Arrays are
// f32 and none is empty.
#pragma once

#include <string_view>

#include "cpu/kernels/call.h"

namespace lockstep::cpu::kernels {

// left, right -> [batch..., rows, columns]
inline constexpr const char* kMatmul = "lockstep.matmul";
// It sums that many terms from zero, and adds them to the result. That decides its bits, and so is
// the same on every processor.
constexpr int64_t terms_summed_at_once(int64_t depth) {
  constexpr int64_t kMost = 256;
  const int64_t sums = (depth + kMost - 1) / kMost;
  return (depth + sums - 1) / sums;
}
// total, left, right -> the total with their product added, in place
inline constexpr const char* kAddMatmul = "lockstep.add_matmul";
// kMatmul for a few rows. It reads the right where that lies, also in 16 bits, once for every
// kMostVectors of them. kMatmul does so by itself for up to kThin.
inline constexpr const char* kThinMatmul = "lockstep.thin_matmul";
inline constexpr int64_t kMostVectors = 24;
inline constexpr int64_t kThin = 8;
// left, right, bias? -> [batch..., rows, columns]
// The left and the result are bf16. So is the right, or else it is rounded as it is read. The bias
// has a number for each column. It needs `has_bfloat16_products`.
inline constexpr const char* kMatmulBFloat16 = "lockstep.matmul_bfloat16";
struct MatmulParameters {
  graph::Ints encode() const;
  static MatmulParameters decode(graph::IntSpan words);

  int64_t depth;
  // For [batch..., rows, depth] and [batch..., depth, columns]. One of the last two of each is 1.
  graph::IntSpan left_strides;
  graph::IntSpan right_strides;
};

// left, right, ends -> products, with the strides of one matrix. The ends are i32, and divide the
// left's rows among a batch of right matrices, or else the depth of two matrices among a batch of
// results. What no group has is zeros. With `has_bfloat16_products` the other three may be bf16.
// Or a batch alone may be in 16 bits, and is then read as by kThinMatmul.
inline constexpr const char* kGroupedMatmul = "lockstep.grouped_matmul";

// [..., length, width] -> [..., width]. The dims may be split in any way.
inline constexpr const char* kSum = "lockstep.sum";
struct SumParameters {
  int64_t length;
  int64_t width;
};

// draws -> numbers in [0, 1). `draws` is a u64: the state of graph/splitmix.h for the first of
// them.
inline constexpr const char* kUniform = "lockstep.uniform";

// Images are [batch, y, x, channel], and weights [output, input, y, x]. All may have a z before
// their y, or neither.
struct ConvolutionParameters {
  struct Steps {
    int64_t stride = 1, padding = 0, dilation = 1;
  };

  Steps x, y, z;
};
//   input, weight -> output
inline constexpr const char* kConvolution = "lockstep.convolution";
//   output, weight -> input
inline constexpr const char* kConvolutionInputGradient = "lockstep.convolution_input_gradient";
//   output, input -> weight
inline constexpr const char* kConvolutionWeightGradient = "lockstep.convolution_weight_gradient";
// The same three on bf16 images, which need `has_bfloat16_products`. The weight is rounded as it is
// read, and its gradient is not. The first two need an even number of channels in their first
// operand, and may have a third: a bias for each of the result's.
inline constexpr const char* kConvolutionBFloat16 = "lockstep.convolution_bfloat16";
inline constexpr const char* kConvolutionInputGradientBFloat16 =
    "lockstep.convolution_input_gradient_bfloat16";
inline constexpr const char* kConvolutionWeightGradientBFloat16 =
    "lockstep.convolution_weight_gradient_bfloat16";
// The first three where each channel has a filter of its own, and weights are [1, y, x, channel].
inline constexpr const char* kDepthwise = "lockstep.depthwise";
inline constexpr const char* kDepthwiseInputGradient = "lockstep.depthwise_input_gradient";
inline constexpr const char* kDepthwiseWeightGradient = "lockstep.depthwise_weight_gradient";
// The same where each group has n inputs and n outputs, and weights are [n, y, x, output]. It
// needs `has_narrow_groups`.
inline constexpr const char* kNarrowGroups = "lockstep.narrow_groups";
inline constexpr const char* kNarrowGroupsInputGradient = "lockstep.narrow_groups_input_gradient";
inline constexpr const char* kNarrowGroupsWeightGradient = "lockstep.narrow_groups_weight_gradient";
// The first three for any groups, whose number follows from the dims. They are fast where each has
// many channels.
inline constexpr const char* kWideGroups = "lockstep.wide_groups";
inline constexpr const char* kWideGroupsInputGradient = "lockstep.wide_groups_input_gradient";
inline constexpr const char* kWideGroupsWeightGradient = "lockstep.wide_groups_weight_gradient";

// Images are [batch, y, x, channel], and may be bf16. A place is an i64 that numbers the pixels of
// an input image, of which there are under 2**31. Of equal numbers the first wins, and of NaNs the
// last.
struct PoolParameters {
  int64_t height, width;
  // With no dilation.
  ConvolutionParameters steps;
};
//   input -> output, places
inline constexpr const char* kMaxPool = "lockstep.max_pool";
//   grad, places -> the input's gradient
inline constexpr const char* kMaxPoolBackward = "lockstep.max_pool_backward";

// image, (positions, weights) for its y if it has one and for its x -> image
// Both images may be bf16. Positions are i64, and like their weights are [tap, output]: an output
// is the weighted sum of the inputs at its positions. A weight of 0 leaves its tap out.
inline constexpr const char* kResample = "lockstep.resample";
struct ResamplingParameters {
  // It then leads from the outputs to the inputs, as a gradient does.
  bool is_transposed;
};

// Arrays are [batch, head, position, feature], with the middle two swapped if heads are inner. The
// logs of the rows' totals are [batch, head, position]. A mask is [batch, head, query, key], in
// which the first three may be 1. Keys and values may have fewer heads, which queries then share.
// Dropout keeps a weight with the chance `kept`. `draws` is as for kUniform.
// With `has_bfloat16_products` the query, key, value, grad and output may all be given as bf16. The
// weights and their gradients are then rounded to that before they are multiplied.
namespace attention_operand {
// The forward pass takes those before the gradient.
enum Place : uint8_t { kQuery, kKey, kValue, kScale, kKept, kDraws, kGrad, kOutput, kLogTotal };
}  // namespace attention_operand
struct AttentionParameters {
  // For the operand in that place, or the result.
  bool has_heads_inner(size_t place) const {
    using enum attention_operand::Place;
    return place == kKey || place == kValue ? key_heads_are_inner : heads_are_inner;
  }

  bool is_causal;
  bool heads_are_inner;
  // The same for the key, the value and their gradients.
  bool key_heads_are_inner;
  // Whether the backward pass scales each row's weights to sum to one. They do not where a mask's
  // large number fills the row, and has rounded the logarithm of its length away.
  bool normalises = false;
};
//   query, key, value, scale, kept, draws, mask? -> output, log totals
//   For one query in f32 and no dropout, the key and the value may be of any one 16-bit dtype.
inline constexpr const char* kAttention = "lockstep.attention";
inline constexpr size_t kPlaceOfMask = attention_operand::kDraws + 1;
//   query, key, value, scale, kept, draws, grad, output, log totals, mask? -> the first three's
//   gradients, and the scores' if there is a fourth result. That is row-major whatever the others
//   are. The key's and the value's may have more heads than those, as if each had been repeated.
inline constexpr const char* kAttentionBackward = "lockstep.attention_backward";
inline constexpr size_t kPlaceOfMaskInBackward = attention_operand::kLogTotal + 1;

// Whether an operand of 4 dims may have any strides of which the last is 1. A model often cuts its
// query, key and value from one product. The same holds for the first three results of
// kAttentionBackward.
inline bool takes_strides(std::string_view kernel, size_t place) {
  return (kernel == kAttention && place < kPlaceOfMask) ||
         (kernel == kAttentionBackward && place < kPlaceOfMaskInBackward);
}

// Their parameter says whether rows are centred. If not, the mean is 0, as an RMS norm has it.
//   input, weight, bias, epsilon -> output, mean, inverse deviation
inline constexpr const char* kLayerNorm = "lockstep.layer_norm";
//   grad, input, mean, inverse deviation, weight -> the gradients of input, weight and bias
inline constexpr const char* kLayerNormBackward = "lockstep.layer_norm_backward";

// The input is [sample, ..., channel], and a statistic is [channel] or [sample, channel]. The input
// may be bf16, and the grad then is too.
//   input -> mean, variance
inline constexpr const char* kChannelMoments = "lockstep.channel_moments";
//   grad, input, centre -> the sums of grad, and of its products with the input less the centre
inline constexpr const char* kChannelGradientSums = "lockstep.channel_gradient_sums";

// Both work along the last dim, and take this as their parameter. kSafe gives zeros for a row that
// is -infinity throughout.
enum class Softmax : uint8_t { kPlain, kSafe, kLog };
//   input -> output
inline constexpr const char* kSoftmax = "lockstep.softmax";
//   grad, output -> the input's gradient
// With a third operand, a row of `grad` is zeros but for one place. The first operand then has that
// number for each row, and the third its place as an i64.
inline constexpr const char* kSoftmaxBackward = "lockstep.softmax_backward";

// input -> the first of each row after a stable sort, and their places as i64. The parameter says
// whether it descends. NaN is the greatest, and a row has under 2**32 elements.
inline constexpr const char* kTopK = "lockstep.top_k";

// Whether the kernel's one result may take the place of any operand of its shape.
inline bool may_overwrite_operand(std::string_view kernel) {
  return kernel == kSoftmax || kernel == kSoftmaxBackward;
}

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
// The same for a layer whose one gate is its hidden state.
struct RnnParameters {
  // Else it takes the tanh.
  bool rectifies;
};
//   gates, the hidden weight transposed, first hidden -> hiddens
inline constexpr const char* kRnn = "lockstep.rnn";
//   grad, the hidden weight, hiddens -> the gradients of the gates and of the first hidden
inline constexpr const char* kRnnBackward = "lockstep.rnn_backward";

// These update all parameters and then each list of state in place. Their other operands are the
// gradients, and numbers that start with the gradients' sign and the weight decay added to them.
// If there is one more list of results, it takes the gradients times a factor, which precedes the
// numbers. The update is then by those, and a gradient may be bf16.
//   The state is exp_avg and exp_avg_sq. Then the share of a parameter that is kept, 1 - beta1,
//   beta2, 1 - beta2, the corrected rate, the root of exp_avg_sq's correction, and epsilon. The
//   two corrected ones are a number for all parameters, or a vector with one for each.
inline constexpr const char* kAdam = "lockstep.adam";
inline constexpr size_t kListsAdamUpdates = 3;
//   The state is velocities, if any. Then the rate, the momentum, 1 - dampening, and whether this
//   is the first step.
inline constexpr const char* kSgd = "lockstep.sgd";

struct SgdParameters {
  size_t updated_lists() const { return has_momentum ? 2 : 1; }

  bool has_momentum;
  bool is_nesterov;
};

struct Entry {
  const char* name;
  void (*kernel)(const Call&);
};

// `capability` is an instruction set, as torch.backends.cpu.get_cpu_capability names it.
std::span<const Entry> vectorised_kernels(std::string_view capability);

// Whether those multiply in bfloat16 on this processor, at twice the rate of float32.
bool has_bfloat16_products(std::string_view capability);

// How many floats their vectors hold.
int64_t lanes_of(std::string_view capability);

// Whether kNarrowGroups takes groups of that width.
bool has_narrow_groups(std::string_view capability, int64_t width);

// One build of simd/ each.
namespace baseline {
std::span<const Entry> entries();
}
namespace avx2 {
std::span<const Entry> entries();
}
namespace avx512 {
std::span<const Entry> entries();
}

}  // namespace lockstep::cpu::kernels
