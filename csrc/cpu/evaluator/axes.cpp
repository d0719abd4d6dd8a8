#include "cpu/evaluator/axes.h"

#include <algorithm>

namespace lockstep::cpu::evaluator {

Axis Axis::in_pieces(int64_t length) const {
  Axis pieces{(size + length - 1) / length, strides};
  for (int64_t& stride : pieces.strides) stride *= length;
  return pieces;
}

Axes axes_of(std::span<const Strided> arrays, IntSpan dims, IntSpan order, size_t least) {
  Axes axes;
  axes.reserve(order.size() + least);
  for (const int64_t dim : order) {
    if (dims[dim] == 1) continue;
    Axis axis{dims[dim], Words(arrays.size())};
    for (size_t i = 0; i < arrays.size(); ++i)
      axis.strides[i] = arrays[i].dims.empty() ? 0 : arrays[i].strides[dim];
    const auto follows_on = [&](int64_t outer, int64_t inner) {
      return outer == inner * dims[dim];
    };
    if (!axes.empty() && std::ranges::equal(axes.back().strides, axis.strides, follows_on)) {
      axis.size *= axes.back().size;
      axes.pop_back();
    }
    axes.push_back(std::move(axis));
  }
  while (axes.size() < least) axes.insert(axes.begin(), {1, Words(arrays.size())});
  return axes;
}

Axis take(Axes& axes, size_t index) {
  Axis taken = std::move(axes[index]);
  axes.erase(axes.begin() + static_cast<ptrdiff_t>(index));
  return taken;
}

int64_t Cursor::places(std::span<const Axis> axes) {
  int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.size;
  return count;
}

void Cursor::seek(int64_t place) {
  std::ranges::fill(index_, 0);
  std::ranges::fill(offsets_, 0);
  for (size_t axis = axes_.size(); place > 0; place /= axes_[axis].size) {
    --axis;
    move(axis, place % axes_[axis].size);
  }
}

void Cursor::advance() {
  for (size_t axis = axes_.size(); axis-- > 0;) {
    if (index_[axis] + 1 < axes_[axis].size) {
      move(axis, 1);
      return;
    }
    if (index_[axis] > 0) move(axis, -index_[axis]);
  }
}

void Cursor::move(size_t axis, int64_t distance) {
  index_[axis] += distance;
  for (size_t i = 0; i < offsets_.size(); ++i) offsets_[i] += distance * axes_[axis].strides[i];
}

}  // namespace lockstep::cpu::evaluator
