#include "graph/convolution.h"

#include "graph/builder.h"

namespace lockstep::graph {
namespace {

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
               IntSpan dims, Precision precision) {
  const auto& [stride, padding, dilation, groups] = window;
  const Shape shape(first.dtype(), dims);
  const Ints ones(stride.size(), 1);
  if (unknown == Unknown::kOutput) {
    return Node::make(op::Convolution{unknown, groups, stride, padding, ones, dilation, precision},
                      shape, {first, second});
  }
  if (unknown == Unknown::kWeight) {
    return Node::make(op::Convolution{unknown, groups, dilation, padding, ones, stride, precision},
                      shape, {second, first});
  }
  Ints margins;
  for (size_t i = 0; i < stride.size(); ++i)
    margins.push_back(((second.dims()[i + 2] - 1) * dilation[i]) - padding[i]);
  return Node::make(op::Convolution{unknown, groups, ones, margins, stride, dilation, precision},
                    shape, {first, reverse(regrouped(second, groups), range(2, second.rank()))});
}

}  // namespace lockstep::graph
