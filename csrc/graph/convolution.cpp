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
  Ints computed(dims.begin(), dims.end());
  for (size_t i = 0; i < stride.size(); ++i) {
    const int64_t taps = second.dims()[i + 2];
    margins.push_back(((taps - 1) * dilation[i]) - padding[i]);
    // XLA takes two taps over every other element, with no padding, for a dim of groups. It then
    // aborts if it swaps the operands. One more element takes padding.
    if (taps == 2 && stride[i] == 2 && margins.back() == 0 &&
        dims[i + 2] == 2 * (first.dims()[i + 2] - 1))
      ++computed[i + 2];
  }
  const Value result =
      Node::make(op::Convolution{unknown, groups, ones, margins, stride, dilation, precision},
                 {first.dtype(), computed},
                 {first, reverse(regrouped(second, groups), range(2, second.rank()))});
  return slice(result, Ints(dims.size()), dims);
}

}  // namespace lockstep::graph
