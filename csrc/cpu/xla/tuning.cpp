#include "cpu/xla/tuning.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <unordered_map>

#include "cpu/kernels/vectorised.h"
#include "cpu/xla/ffi.h"
#include "graph/builder.h"
#include "graph/passes/factors.h"
#include "graph/splitmix.h"

namespace lockstep::cpu {
namespace {

using graph::Ints;
using graph::Value;

// Returns an array of any dtype in place, and does nothing.
constexpr const char* kIdentity = "lockstep.identity";
constexpr const char* kUnpack = "lockstep.unpack_scalars";

// Its parameter is the number of rows, to each of which every operand adds its share.
constexpr const char* kJoin = "lockstep.concatenate";
// Its operands are an array and the number of the first row to copy.
constexpr const char* kRows = "lockstep.rows";

constexpr int64_t kLanes = 16;
// XLA makes one function of a join, or of a chain of updates, and takes quadratic time over it.
constexpr size_t kMostPieces = 32;
constexpr size_t kMostJoined = 8;

bool folds_into_lanes(int64_t length) { return length >= 2 * kLanes && length % kLanes == 0; }

// XLA vectorises a reduction only across the last dim, not along it. So the last dim is folded
// into lanes that are reduced side by side, and a barrier keeps the two stages from being merged.
graph::Values fold_into_lanes(const graph::Node& node, graph::Values operands) {
  if (node.op != graph::Op::kReduce) return rebuild(node, std::move(operands));
  const auto [combiner, reduced] = node.as<graph::op::Reduce>();
  const Value x = operands[0];
  const int64_t last = x.rank() - 1;
  if (reduced.back() != last || !folds_into_lanes(x.dim(last))) {
    return rebuild(node, std::move(operands));
  }
  const auto reduce_to = [&](const Value& input, graph::Shape shape, graph::IntSpan dims) {
    return graph::Node::make(graph::op::Reduce{combiner, dims}, shape, {input, operands[1]});
  };
  Ints folded = x.dims();
  folded.back() /= kLanes;
  folded.push_back(kLanes);
  const graph::Shape result = node.shape();
  const Value lanes = reduce_to(reshape(x, folded),
                                {x.dtype(), graph::joined(result.dims(), Ints{kLanes})}, reduced);
  return {reduce_to(barrier(lanes), result, Ints{result.rank()})};
}

// XLA fuses a chain of elementwise ops, such as a running total, and so holds everything that feeds
// it until the end. A call ends a chain that would hold many large values; a barrier is dropped
// too early to do that.
class ChainBreaker {
 public:
  graph::Values operator()(const graph::Node& node, graph::Values operands) {
    constexpr int64_t kLarge = int64_t{1} << 20;
    constexpr int64_t kMostBytes = int64_t{64} << 20;
    constexpr size_t kMostValues = 8;
    graph::Values results = rebuild(node, std::move(operands));
    if (node.op == graph::Op::kDynamicUpdateSlice) {
      const graph::Node* origin = &node.operands.front().node();
      while (origin->op == graph::Op::kReshape) origin = &origin->operands.front().node();
      const size_t updates = updates_until_[&node] = updates_until_[origin] + 1;
      return updates % kMostPieces == 0 ? break_after(results) : results;
    }
    if (!fuses(node)) return results;
    std::set<const graph::Result*> held;
    for (const Value& operand : node.operands) {
      if (const auto found = held_by_.find(&operand.node()); found != held_by_.end()) {
        held.insert(found->second.begin(), found->second.end());
      } else if (operand.node().op != graph::Op::kParameter && operand.shape().bytes() >= kLarge) {
        held.insert(&operand.result());
      }
    }
    int64_t bytes = 0;
    for (const graph::Result* each : held) bytes += each->shape.bytes();
    if (held.size() > kMostValues && bytes > kMostBytes) return break_after(results);
    held_by_.emplace(&node, std::move(held));
    return results;
  }

 private:
  static graph::Values break_after(const graph::Values& results) {
    return custom_call(kIdentity, results, std::array{results[0].shape()}, {}, 1);
  }

  static bool fuses(const graph::Node& node) {
    using enum graph::Op;
    return std::ranges::count(
               std::array{kElementwise, kCompare, kReshape, kTranspose, kBroadcast, kIota},
               node.op) > 0;
  }

  std::unordered_map<const graph::Node*, std::set<const graph::Result*>> held_by_;
  std::unordered_map<const graph::Node*, size_t> updates_until_;
};

// A matrix or a batch of them, as memory and the strides of the dims in `order`.
std::pair<Value, Ints> as_strided(const Value& operand, const Ints& order) {
  const graph::Node& node = operand.node();
  if (node.op == graph::Op::kTranspose) {
    const graph::IntSpan permutation = node.as<graph::op::Transpose>().permutation;
    if (std::ranges::count(permutation.last(2), operand.rank() - 1) == 1) {
      const Value& memory = node.operands.front();
      const Ints strides = graph::pick(graph::row_major_strides(memory.dims()), permutation);
      return {memory, graph::pick(strides, order)};
    }
  }
  return {operand, graph::pick(graph::row_major_strides(operand.dims()), order)};
}

// XLA splits the sum along a long dim into windows, which it neither vectorises nor fuses. The
// kernel takes the last run of adjacent dims, and leaves any others. It also takes sums of columns
// whose terms are no products: XLA would compute such terms again for each of their users.
graph::Values sum_by_kernel(const graph::Node& node, graph::Values operands) {
  constexpr int64_t kWindow = 32;
  const Value& x = operands[0];
  const auto [combiner, dims] = node.as<graph::op::Reduce>();
  Ints others(dims.begin(), dims.end());
  const int64_t end = others.back() + 1;
  int64_t begin = end;
  for (; !others.empty() && others.back() == begin - 1; --begin) others.pop_back();
  const Ints run = graph::range(begin, end);
  Ints lengths = graph::pick(x.dims(), run);
  if (end == x.rank() && folds_into_lanes(lengths.back())) lengths.back() /= kLanes;
  const bool is_of_products = x.node().applies(graph::Primitive::kMultiply);
  const bool is_of_plain_columns =
      end < x.rank() && !is_of_products && graph::product(lengths) > kWindow;
  if (combiner != graph::Combiner::kSum || x.size() < kWindow * kWindow ||
      (std::ranges::max(lengths) <= kWindow && !is_of_plain_columns)) {
    return rebuild(node, std::move(operands));
  }
  const graph::Shape shape(x.dtype(), graph::pick(x.dims(), graph::other_dims(x.rank(), run)));
  const kernels::SumParameters sizes{x.size() / shape.size(),
                                     graph::product(std::span(x.dims()).subspan(end))};
  return {graph::sum(
      graph::custom_call(kernels::kSum, {x}, {&shape, 1}, encoding::encode(sizes))[0], others)};
}

// A scan over layers has one of these for each gradient, and XLA would compile each by itself.
bool takes_rows_of_a_loop(const graph::Node& node) {
  if (node.op != graph::Op::kDynamicSlice || node.shape().size() == 0) return false;
  const Value& x = node.operands.front();
  const graph::Node* source = &x.node();
  while (source->op == graph::Op::kReshape) source = &source->operands.front().node();
  return source->op == graph::Op::kLoopEnd && node.operands[1].node().op == graph::Op::kScalar &&
         node.shape().size() / node.shape().dims().front() == x.size() / x.dim(0);
}

// A call that waits for no array would run at the program's start, and all its like would be held
// at once. Plain ops are fused into their users.
graph::Values uniform_by_xla(const graph::Node& node, graph::Values operands) {
  if (node.as<graph::op::CustomCall>().target != kernels::kUniform)
    return rebuild(node, std::move(operands));
  const Value places = graph::iota({graph::DType::kU64, {node.shape().size()}}, 0);
  return {reshape(graph::splitmix::uniform_at(operands.front(), places), node.shape().dims())};
}

graph::Values by_kernel(const graph::Node& node, graph::Values operands) {
  if (node.op == graph::Op::kCustomCall) return uniform_by_xla(node, std::move(operands));
  if (takes_rows_of_a_loop(node))
    return graph::custom_call(kRows, {operands[0], operands[1]}, node.shapes());
  if (const graph::Shape shape = node.shape();
      node.op == graph::Op::kConcatenate && operands.size() > kMostJoined && shape.size() > 0) {
    const int64_t dim = node.as<graph::op::Concatenate>().dim;
    return graph::custom_call(kJoin, std::move(operands), {&shape, 1},
                              Ints{graph::product(std::span(shape.dims()).first(dim))});
  }
  if (node.shape().dtype() == graph::DType::kF32) {
    if (node.op == graph::Op::kDot) return matmul_by_kernel(node, std::move(operands));
    if (node.op == graph::Op::kReduce) return sum_by_kernel(node, std::move(operands));
  }
  return rebuild(node, std::move(operands));
}

void join_rows(const kernels::Call& call) {
  const int64_t rows = call.parameters.front();
  std::byte* next = call.results.front().data;
  for (int64_t row = 0; row < rows; ++row) {
    for (const kernels::Array& part : call.operands) {
      const size_t bytes = part.bytes().size() / rows;
      next = std::copy_n(part.data + (row * bytes), bytes, next);
    }
  }
}

void copy_rows(const kernels::Call& call) {
  const kernels::Array& all = call.operands[0];
  const int64_t first = *reinterpret_cast<const int64_t*>(call.operands[1].data);
  const std::span<std::byte> rows = call.results.front().bytes();
  std::copy_n(all.data + (first * (std::ssize(all.bytes()) / all.dims.front())), rows.size(),
              rows.data());
}

void unpack(const kernels::Call& call) {
  const std::byte* word = call.operands.front().data;
  for (const kernels::Array& result : call.results) {
    std::memcpy(result.data, word, result.bytes().size());
    word += sizeof(uint64_t);
  }
}

}  // namespace

graph::Values matmul_by_kernel(const graph::Node& node, graph::Values operands) {
  const graph::Shape result = node.shape();
  const auto [batch_rank, left_dim, right_dim, precision] = node.as<graph::op::Dot>();
  const int64_t depth = operands[0].dim(left_dim);
  // XLA's own loops suit a product with a vector or little more, but add a long sum term by term.
  constexpr int64_t kLongSum = 2048;
  if (operands[0].rank() != batch_rank + 2 || operands[1].rank() != batch_rank + 2 ||
      result.size() == 0 ||
      (depth < kLongSum &&
       std::min({result.dims()[batch_rank], depth, result.dims().back()}) < 4)) {
    return rebuild(node, std::move(operands));
  }
  const auto order = [&](bool swapped) {
    Ints dims = graph::range(0, batch_rank + 2);
    if (swapped) std::swap(dims[batch_rank], dims.back());
    return dims;
  };
  const auto [left, left_strides] = as_strided(operands[0], order(left_dim == batch_rank));
  const auto [right, right_strides] = as_strided(operands[1], order(right_dim != batch_rank));
  return graph::custom_call(kernels::kMatmul, {left, right}, {&result, 1},
                            kernels::MatmulParameters{depth, left_strides, right_strides}.encode());
}

graph::Function reduce_in_lanes(const graph::Function& function, int64_t devices) {
  if (devices == 0) return rewrite(function, fold_into_lanes);
  const graph::TilingGuesser guesser(function, devices);
  return rewrite(function, [&](const graph::Node& node, graph::Values operands) {
    if (node.op != graph::Op::kReduce) return rebuild(node, std::move(operands));
    const graph::Tiling* tiling = guesser.tiling(node.operands.front());
    const bool is_safe =
        is_manual(tiling) ||
        (operands.front().rank() > 1 && (tiling == nullptr || tiling->splits.back().count == 1));
    return is_safe ? fold_into_lanes(node, std::move(operands))
                   : rebuild(node, std::move(operands));
  });
}

graph::Function call_kernels(const graph::Function& function) {
  return rewrite(rewrite(function, by_kernel), ChainBreaker());
}

graph::Values unpack_by_kernel(const Value& packed, std::span<const graph::Shape> shapes) {
  return graph::custom_call(kUnpack, {packed}, shapes);
}

void register_tuning_kernels(const pjrt::Plugin& plugin) {
  register_kernel(plugin, kIdentity, [](const kernels::Call& /*call*/) {});
  register_kernel(plugin, kUnpack, unpack);
  register_kernel(plugin, kJoin, join_rows);
  register_kernel(plugin, kRows, copy_rows);
}

}  // namespace lockstep::cpu
