// Every op that a platform may record in its own way, such as by a kernel. Each hook is called once
// the op has checked its arguments, and an empty or false result leaves the op to its portable
// code. Results of 16-bit operands are in f32.
#pragma once

#include "graph/convolution.h"
#include "ops/lowering.h"
#include "runtime/hook.h"

namespace lockstep::ops {

struct AttentionGradient;
class Channels;
struct Heads;
struct Sweep;
class OptimizerStep;

// kSafe gives zeros for a row that is -infinity throughout.
enum class Softmax : uint8_t { kPlain, kSafe, kLog };

namespace hooks {

using runtime::Hook;
using V = const Value&;

// Of operands that are promoted and widened, as pointwise.h says.
inline constexpr Hook<Value(V, V)> add;

inline constexpr Hook<Value(Softmax, V x, int64_t dim)> softmax;
inline constexpr Hook<Value(Softmax, V grad, V output, int64_t dim)> softmax_backward;

// Returns the output, the mean and the inverse deviation. A weight or bias may be empty. Unless it
// `centres`, the mean is taken as 0, which makes it an RMS norm.
inline constexpr Hook<Values(V input, graph::IntSpan row, V weight, V bias, double epsilon,
                             bool centres)>
    layer_norm;
// Returns the gradients of the input, the weight and the bias. An RMS norm's mean is empty.
inline constexpr Hook<Values(V grad, V input, graph::IntSpan row, V mean, V inverse_std, V weight)>
    layer_norm_backward;

// As the methods of channels.h.
inline constexpr Hook<Values(const Channels&)> channel_moments;
inline constexpr Hook<Values(const Channels&, V grad, V centre)> channel_gradient_sums;

// Returns the output, and the log of each row's total weight.
inline constexpr Hook<Values(const Heads&)> attention;
// Returns the gradients of the query, the key and the value, and of the mask if that is wanted.
inline constexpr Hook<Values(const Heads&, const AttentionGradient&)> attention_backward;

// As graph::dot of two matrices or batches of them, in their own dtype. Two matrices may
// have a bias for each column. The dims count from the matrix's first.
inline constexpr Hook<Value(V left, V right, int64_t left_dim, int64_t right_dim, V bias)>
    matrix_product;

// The same for `_grouped_mm` of a matrix, in any dtype. `ends` divides the left's rows if the right
// is a batch, and else the terms. Rows past the last end give zeros.
inline constexpr Hook<Value(V left, V right, int64_t left_dim, int64_t right_dim, V ends)>
    grouped_product;

// Takes that many numbers from the generator's stream, and gives the top 24 bits of each as an f32
// in [0, 1).
inline constexpr Hook<Value(graph::IntSpan dims, const optional<at::Generator>&)> uniform;

// The first `count` of each row once it is sorted, and their places. Ties keep their order.
inline constexpr Hook<Values(V rows, int64_t count, bool descending)> top_k;

// An op that ATen's kernel takes in fewer passes, by its name and the arguments that follow `x`.
// The kernel runs later, so it must accept them. An `out=` form spares a copy.
inline constexpr Hook<Values(const c10::OperatorName&, V x, Arguments options,
                             std::span<const graph::Shape> results)>
    in_fewer_passes;

// As graph::convolve, of operands that have not been widened.
inline constexpr Hook<Value(graph::Unknown, V first, V second, const graph::Window&,
                            graph::IntSpan dims)>
    convolve;

// The same for 16-bit operands, plus `bias` if there is one. The result may be in their dtype.
inline constexpr Hook<Value(graph::Unknown, V first, V second, const graph::Window&,
                            graph::IntSpan dims, V bias)>
    narrow_convolve;

// These take a whole op, whose outputs have been declared.
inline constexpr Hook<bool(Arguments, Outputs&, const graph::Window&)> convolution;
inline constexpr Hook<bool(Arguments, Outputs&, const graph::Window&)> convolution_backward;
// `rank` counts the spatial dims.
inline constexpr Hook<bool(const c10::OperatorName&, Arguments, Outputs&, int64_t rank)> pooling;

// For the rules: weighted sums along the one or two dims of a channels-last image, which then have
// those `sizes`. `taps` has the positions and the weights for each, as [tap, output]. Transposed,
// it gives the gradient. The result is in the image's dtype.
inline constexpr Hook<Value(V image, const Values& taps, graph::IntSpan sizes, bool is_transposed)>
    resample;

// As the functions of sweep.h.
inline constexpr Hook<Values(const Sweep&, V gates, V hidden_bias)> sweep;
inline constexpr Hook<Values(const Sweep&, const Values& traces, const Values& grads)> sweep_back;

// For the rules: any functional op by a library's kernel, such as LAPACK's, into `outputs`. Returns
// whether the kernel accepted its arguments, and the outputs are zeros if not.
inline constexpr Hook<Value(const c10::OperatorName&, Arguments, at::TensorList outputs)>
    library_call;

inline constexpr Hook<bool(OptimizerStep&, bool decouples_decay)> adam;
inline constexpr Hook<bool(OptimizerStep&)> sgd;

}  // namespace hooks
}  // namespace lockstep::ops
