#include "cpu/xla/splitting.h"

#include <algorithm>

#include "cpu/kernels/vectorised.h"
#include "cpu/xla/tuning.h"
#include "graph/passes/per_device.h"

namespace lockstep::cpu {
namespace {

using graph::Factors;
using graph::Ints;
using graph::Node;
constexpr int64_t kUnsplit = Factors::kUnsplit;

// `of_dims` gives the factors of an array from its place among the operands and then the results.
template <class OfDims>
Factors factors_by(const Node& node, OfDims of_dims) {
  Factors factors;
  size_t place = 0;
  for (const graph::Value& operand : node.operands)
    factors.operands.push_back(of_dims(place++, operand.dims()));
  for (const graph::Result& result : node.results())
    factors.results.push_back(of_dims(place++, result.shape.dims()));
  return factors;
}

Ints leading(const Ints& dims, int64_t count) {
  Ints factors(dims.size(), kUnsplit);
  for (int64_t dim = 0; dim < count; ++dim) factors[dim] = dim;
  return factors;
}

// By sample and by head.
Factors of_attention(const Node& node, size_t place_of_mask) {
  const auto kind =
      encoding::decode<kernels::AttentionParameters>(node.as<graph::op::CustomCall>().parameters);
  return factors_by(node, [&](size_t place, const Ints& dims) {
    if (dims.empty()) return Ints();
    Ints factors = leading(dims, 2);
    const size_t index = place < node.operands.size() ? place : place - node.operands.size();
    if (place == place_of_mask && place < node.operands.size()) {
      for (const int dim : {0, 1}) factors[dim] = dims[dim] == 1 ? kUnsplit : dim;
    } else if (kind.has_heads_inner(index) && dims.size() == 4) {
      std::swap(factors[1], factors[2]);
    }
    return factors;
  });
}

// By row.
std::optional<Factors> of_layer_norm(const Node& node, size_t weight,
                                     std::initializer_list<size_t> without_rows) {
  const int64_t rank = node.operands.front().rank();
  const int64_t row_dims = rank - node.operands[weight].rank();
  bool is_usual = true;
  Factors factors = factors_by(node, [&](size_t place, const Ints& dims) {
    if (std::ranges::count(without_rows, place) > 0) return leading(dims, 0);
    is_usual = is_usual && std::ssize(dims) == rank;
    return leading(dims, is_usual ? row_dims : 0);
  });
  return is_usual ? std::optional(factors) : std::nullopt;
}

// By sample.
Factors of_convolution(const Node& node, size_t weight) {
  return factors_by(
      node, [&](size_t place, const Ints& dims) { return leading(dims, place == weight ? 0 : 1); });
}

std::optional<Factors> factors_of_kernel(const Node& node) {
  using namespace kernels;
  const std::string_view target = node.as<graph::op::CustomCall>().target;
  if (target == kAttention) return of_attention(node, kPlaceOfMask);
  if (target == kAttentionBackward) return of_attention(node, kPlaceOfMaskInBackward);
  if (target == kLayerNorm) return of_layer_norm(node, 1, {1, 2, 3});
  if (target == kLayerNormBackward) return of_layer_norm(node, 4, {4, 6, 7});
  if (target == kConvolution || target == kConvolutionInputGradient || target == kDepthwise ||
      target == kDepthwiseInputGradient || target == kNarrowGroups ||
      target == kNarrowGroupsInputGradient || target == kWideGroups ||
      target == kWideGroupsInputGradient)
    return of_convolution(node, 1);
  if (target == kConvolutionWeightGradient || target == kDepthwiseWeightGradient ||
      target == kNarrowGroupsWeightGradient || target == kWideGroupsWeightGradient)
    return of_convolution(node, 2);
  if (target != kSoftmax && target != kSoftmaxBackward) return std::nullopt;
  return factors_by(
      node, [](size_t /*place*/, const Ints& dims) { return leading(dims, std::ssize(dims) - 1); });
}

graph::Values remake(const Node& node, graph::Values operands,
                     std::span<const graph::Shape> shapes) {
  graph::Values results = Node::restore(node.op, node.words(), shapes, std::move(operands));
  const Node& local = results.front().node();
  return node.op == graph::Op::kDot ? matmul_by_kernel(local, local.operands) : results;
}

size_t updated_count(const Node& node) {
  if (node.op != graph::Op::kCustomCall) return 0;
  const auto [target, in_place, parameters] = node.as<graph::op::CustomCall>();
  if (target == kernels::kAdam) return in_place / kernels::kListsAdamUpdates;
  if (target != kernels::kSgd) return 0;
  return in_place / encoding::decode<kernels::SgdParameters>(parameters).updated_lists();
}

bool is_float32_product(const Node& node) {
  return node.op == graph::Op::kDot && node.shape().dtype() == graph::DType::kF32;
}

}  // namespace

graph::Function call_kernels_per_device(const graph::Function& function, int64_t devices) {
  return call_per_device(function, devices,
                         {factors_of_kernel, remake, is_float32_product, updated_count});
}

}  // namespace lockstep::cpu
