// What a node can be: a struct of attributes for each Op. `Node::make` takes one, and `node.as`
// gives it back. A span in one that `as` returned lives as long as the node.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "graph/primitives.h"
#include "graph/shape.h"

namespace lockstep::graph {

enum class Op : uint8_t {
  kData,
  kScalar,
  kParameter,
  kConstant,
  kIota,
  kToken,
  kElementwise,
  kCompare,
  kBitcast,
  kBroadcast,
  kReshape,
  kTranspose,
  kReverse,
  kSlice,
  kDynamicSlice,
  kDynamicUpdateSlice,
  kStrided,
  kPad,
  kConcatenate,
  kReduce,
  kDot,
  kConvolution,
  kGather,
  kScatter,
  kSort,
  kFft,
  kCholesky,
  kSolveTriangular,
  kBarrier,
  kCheck,
  kLoopStart,
  kLoopEnd,
  kCustomCall,
  kPluginCall,
  kCollective,
  kRetile,
};

struct Tiling;

// On booleans, sum and max mean "any", product and min "all".
enum class Combiner : uint8_t { kSum, kProduct, kMax, kMin };
enum class Direction : uint8_t {
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual
};
// Which of a convolution's three arrays is computed from the other two.
enum class Unknown : uint8_t { kOutput, kInput, kWeight };
// How much of a float32 factor a product must use. A processor uses all, whatever this says.
enum class Precision : uint8_t {
  kFull,
  // At least TensorFloat-32's 11 bits.
  kHigh,
  // Whatever is fastest: TensorFloat-32 on a GPU, and bfloat16 on a TPU.
  kFastest,
};

namespace op {

template <Op op>
struct WithoutAttributes {
  static constexpr Op kOp = op;
};
// Contents on the device. A pending node turns into this when it is cut.
using Data = WithoutAttributes<Op::kData>;
// The start of an effect chain.
using Token = WithoutAttributes<Op::kToken>;
using Bitcast = WithoutAttributes<Op::kBitcast>;
using Reshape = WithoutAttributes<Op::kReshape>;
// The last operands of these two are a start for each dim.
using DynamicSlice = WithoutAttributes<Op::kDynamicSlice>;
using DynamicUpdateSlice = WithoutAttributes<Op::kDynamicUpdateSlice>;
// Forward and unscaled, along the last dim.
using Fft = WithoutAttributes<Op::kFft>;
// Of the lower triangles of the last two dims. A matrix that has no factor gives NaN.
using Cholesky = WithoutAttributes<Op::kCholesky>;
// An identity, on any number of values, that XLA does not fuse across.
using Barrier = WithoutAttributes<Op::kBarrier>;
// Its operands are an index and the values that a loop carries, and its results stand for them in
// every pass. The nodes that depend on it are the loop's body, and only that loop's end uses them.
using LoopStart = WithoutAttributes<Op::kLoopStart>;

// Stands for Data in a Function.
struct Parameter {
  static constexpr Op kOp = Op::kParameter;
  const Tiling* tiling;
};

// Passed to the program as an argument, so no part of its structure.
struct Scalar {
  static constexpr Op kOp = Op::kScalar;
  uint64_t bits;
};

struct Constant {
  static constexpr Op kOp = Op::kConstant;
  // The integer, or the bits of a double.
  int64_t word;
};

struct Iota {
  static constexpr Op kOp = Op::kIota;
  int64_t dim;
};

// In these two, operands of rank 0 are broadcast.
struct Elementwise {
  static constexpr Op kOp = Op::kElementwise;
  Primitive primitive;
};

struct Compare {
  static constexpr Op kOp = Op::kCompare;
  Direction direction;
};

struct Broadcast {
  static constexpr Op kOp = Op::kBroadcast;
  // The result's dim for each of the operand's.
  IntSpan placement;
};

struct Transpose {
  static constexpr Op kOp = Op::kTranspose;
  // The operand's dim for each of the result's.
  IntSpan permutation;
};

struct Reverse {
  static constexpr Op kOp = Op::kReverse;
  IntSpan dims;
};

struct Slice {
  static constexpr Op kOp = Op::kSlice;
  IntSpan starts;
};

// A view with any strides, of the first operand in row-major order. That is made of rows, of which
// the view takes only whole ones, and the second operand numbers the row where it starts.
struct Strided {
  static constexpr Op kOp = Op::kStrided;
  IntSpan strides;
  int64_t row_length;
};

// The second operand is the fill.
struct Pad {
  static constexpr Op kOp = Op::kPad;
  IntSpan low;
};

struct Concatenate {
  static constexpr Op kOp = Op::kConcatenate;
  int64_t dim;
};

// The second operand is the neutral element.
struct Reduce {
  static constexpr Op kOp = Op::kReduce;
  Combiner combiner;
  // In ascending order.
  IntSpan dims;
};

struct Dot {
  static constexpr Op kOp = Op::kDot;
  int64_t batch_rank;
  // The dims that are contracted.
  int64_t left_dim;
  int64_t right_dim;
  Precision precision = Precision::kFull;
};

// The second operand slides over the first. The lists have an entry for each spatial dim.
struct Convolution {
  static constexpr Op kOp = Op::kConvolution;
  Unknown unknown;
  int64_t groups;
  IntSpan strides;
  IntSpan low_padding;
  IntSpan first_dilation;
  IntSpan second_dilation;
  Precision precision = Precision::kFull;
};

// In these two, the second operand's last dim runs over `dims`. Only a pass sets `batch_dims`,
// along which the first two operands run side by side.
struct Gather {
  static constexpr Op kOp = Op::kGather;
  IntSpan dims;
  IntSpan batch_dims;
};

struct Scatter {
  static constexpr Op kOp = Op::kScatter;
  // None to overwrite.
  std::optional<Combiner> combiner;
  IntSpan dims;
  IntSpan batch_dims;
};

struct Sort {
  static constexpr Op kOp = Op::kSort;
  int64_t dim;
  bool descending;
};

// The x for which the first operand times x is the second.
struct SolveTriangular {
  static constexpr Op kOp = Op::kSolveTriangular;
  bool is_lower;
  bool has_unit_diagonal;
};

// An identity on i64 values that fails whatever is computed from it, unless all lie in the range.
struct Check {
  static constexpr Op kOp = Op::kCheck;
  // With static storage. If the values are indices this is the op to blame, and else the message.
  const char* text;
  bool is_of_indices;
  int64_t lowest;
  int64_t highest;
};

// Its operands are the index of its start, and then the start's operands for the next pass. Its
// results are what those are after the last pass.
struct LoopEnd {
  static constexpr Op kOp = Op::kLoopEnd;
  int64_t most_passes;
  // If so, a pass is made only while the first value after the index is true.
  bool has_condition;
};

// Calls a kernel of the platform's. One with an effect has a token as its last operand and result.
struct CustomCall {
  static constexpr Op kOp = Op::kCustomCall;
  // With static storage.
  const char* target;
  // That many results reuse the memory of the first operands.
  int64_t in_place;
  IntSpan parameters;
};

// Calls a kernel that the plugin's compiler knows, on row-major arrays.
struct PluginCall {
  static constexpr Op kOp = Op::kPluginCall;
  std::string target;
  std::string configuration;
};

// One of StableHLO's own. All those of a program have the same members, which are its replicas.
struct Collective {
  static constexpr Op kOp = Op::kCollective;
  // kAllReduce and kPermute take any shape. In the others, dim 0 of the operand or the result runs
  // over the members, and is 1 if it does not.
  enum class Kind : uint8_t { kAllReduce, kAllGather, kReduceScatter, kAllToAll, kPermute };

  Kind kind = Kind::kAllGather;
  Combiner combiner = Combiner::kSum;
  // Ranks in the job.
  Ints members;
  // For kPermute, positions among the members: a source, its target, the next source and so on.
  Ints pairs;
  // As the user would know the call.
  std::string description;
  std::chrono::milliseconds timeout{0};
  // Set only by a pass, for a program whose replicas are all ranks: these, group by group.
  Ints groups;
};

// Says how its result lies on the devices of a partitioned program; see tiling.h.
struct Retile {
  static constexpr Op kOp = Op::kRetile;
  // The last two go from a whole value to each device's tile of it, and back.
  enum class Kind : uint8_t { kIdentity, kToLocal, kToGlobal };

  Kind kind;
  const Tiling* tiling;
};

}  // namespace op
}  // namespace lockstep::graph
