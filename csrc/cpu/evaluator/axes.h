// Walking over several arrays of the same dims at once.
#pragma once

#include "cpu/evaluator/strided.h"

namespace lockstep::cpu::evaluator {

struct Axis {
  // The axis that runs over this one's pieces of that length.
  Axis in_pieces(int64_t length) const;
  // That of the piece `index`, of which the last may be short.
  int64_t piece_length(int64_t index, int64_t length) const {
    return std::min(length, size - (index * length));
  }

  int64_t size;
  // One for each array.
  Words strides;
};

using Axes = std::vector<Axis, graph::Recycler<Axis>>;

// The fewest axes that visit those dims in that order, but at least `least`. An array of rank 0
// stands still.
Axes axes_of(std::span<const Strided> arrays, IntSpan dims, IntSpan order, size_t least);

// Removes it.
Axis take(Axes& axes, size_t index);

// Counts through the places of some axes, the last fastest.
class Cursor {
 public:
  Cursor(std::span<const Axis> axes, size_t arrays, int64_t place = 0)
      : axes_(axes), index_(axes.size()), offsets_(arrays) {
    seek(place);
  }

  static int64_t places(std::span<const Axis> axes);

  void seek(int64_t place);
  void advance();
  IntSpan index() const { return index_; }
  IntSpan offsets() const { return offsets_; }

 private:
  void move(size_t axis, int64_t distance);

  std::span<const Axis> axes_;
  Words index_;
  Words offsets_;
};

}  // namespace lockstep::cpu::evaluator
