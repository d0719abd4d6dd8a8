#include "graph/convolution.h"

#include <array>

#include "graph/builder.h"

// A node's attributes are the Unknown, the groups, and for each spatial dim the stride, the low
// padding and the dilations of the two operands.

namespace lockstep::graph {
namespace {

constexpr int64_t kPerDim = 4;

int64_t dilated(int64_t size, int64_t dilation) { return ((size - 1) * dilation) + 1; }

// [groups * a, b, space...] becomes [a, groups * b, space...].
Value regrouped(const Value& weight, int64_t groups) {
  if (groups == 1) return weight;
  Ints dims = weight.dims();
  dims[0] /= groups;
  Ints order = range(0, weight.rank() + 1);
  std::swap(order[0], order[1]);
  const Value swapped = transpose(reshape(weight, joined(Ints{groups}, dims)), order);
  dims[1] *= groups;
  return reshape(swapped, dims);
}

}  // namespace

Value convolve(Unknown unknown, const Value& first, const Value& second, const Window& window,
               IntSpan dims) {
  Ints attributes{static_cast<int64_t>(unknown), window.groups};
  for (size_t i = 0; i < window.stride.size(); ++i) {
    const int64_t stride = window.stride[i];
    const int64_t padding = window.padding[i];
    const int64_t dilation = window.dilation[i];
    const int64_t reach = (second.dims()[i + 2] - 1) * dilation;
    const std::array<Ints, 3> by_unknown{Ints{stride, padding, 1, dilation},
                                         Ints{1, reach - padding, stride, dilation},
                                         Ints{dilation, padding, 1, stride}};
    attributes = joined(attributes, by_unknown.at(static_cast<size_t>(unknown)));
  }
  Values operands = unknown == Unknown::kWeight ? Values{second, first} : Values{first, second};
  if (unknown == Unknown::kInput)
    operands[1] = reverse(regrouped(second, window.groups), range(2, second.rank()));
  return Node::make(Op::kConvolution, {first.dtype(), dims}, std::move(operands), attributes);
}

std::string convolution_attributes(const Node& node) {
  const auto unknown = static_cast<Unknown>(node.attributes[0]);
  const Ints& result = node.results().front().shape.dims();
  const int64_t count = std::ssize(result) - 2;
  std::array<Ints, kPerDim> lists;
  std::string padding;
  for (int64_t i = 0; i < count; ++i) {
    const IntSpan numbers = IntSpan(node.attributes).subspan(2 + (kPerDim * i), kPerDim);
    for (int64_t list = 0; list < kPerDim; ++list) lists.at(list).push_back(numbers[list]);
    const int64_t low = numbers[1];
    int64_t high = ((result[i + 2] - 1) * numbers[0]) +
                   dilated(node.operands[1].dim(i + 2), numbers[3]) -
                   dilated(node.operands[0].dim(i + 2), numbers[2]) - low;
    // cuDNN takes only even padding, and what no window reaches is free to choose.
    if (high < low && low - high < numbers[0]) high = low;
    padding += (i > 0 ? ", [" : "[") + join(Ints{low, high}, ", ") + "]";
  }
  const std::string space = ", " + join(range(0, count), ", ") + "]";
  const bool is_weight = unknown == Unknown::kWeight;
  const std::string images = (is_weight ? "[f, b" : "[b, f") + space;
  const std::string groups = std::to_string(node.attributes[1]);
  return "dimension_numbers = #stablehlo.conv<" + images + "x" +
         (unknown == Unknown::kOutput ? "[o, i" : "[i, o") + space + "->" + images +
         ">, window_strides = array<i64: " + join(lists[0], ", ") + ">, padding = dense<[" +
         padding + "]> : tensor<" + std::to_string(count) +
         "x2xi64>, lhs_dilation = array<i64: " + join(lists[2], ", ") +
         ">, rhs_dilation = array<i64: " + join(lists[3], ", ") +
         ">, feature_group_count = " + (is_weight ? "1" : groups) +
         " : i64, batch_group_count = " + (is_weight ? groups : "1") + " : i64";
}

}  // namespace lockstep::graph
