// How a value lies on the devices of a partitioned program, which are all those of the job.
//
// Tilings are interned, so a pointer stands for one. Null means that nobody has chosen, and that
// each device has the whole value.
#pragma once

#include <unordered_set>

#include "graph/node.h"

namespace lockstep::graph {

// A division into `count` parts, and the part that each device has.
struct Split {
  static Split none(int64_t devices) { return {1, Ints(devices)}; }
  // Each of these parts divided again by `inner`.
  Split then(const Split& inner) const;
  // Whether all parts are on equally many devices.
  bool is_fair() const;

  auto operator<=>(const Split&) const = default;

  int64_t count;
  Ints parts;
};

// Where a device's tile lies in the value. It may be smaller than the others, or empty.
struct Block {
  Ints starts;
  Ints sizes;
};

struct Tiling {
  // Together the splits must be fair.
  static const Tiling* of(std::vector<Split> splits, int64_t devices);
  static const Tiling* whole(int64_t rank, int64_t devices);
  // Each device has a value of its own, of the value's shape.
  static const Tiling* manual();

  // The tiles in row-major order.
  Split tiles() const;
  bool is_whole() const;
  bool divides(Shape shape) const;
  // What a device holds, with the padding of a last tile.
  Shape tile_shape(Shape shape) const;
  Block block(Shape shape, int64_t device) const;

  auto operator<=>(const Tiling&) const = default;

  // One for each dim.
  std::vector<Split> splits;
  int64_t devices = 0;
  bool is_manual = false;
};

inline bool is_manual(const Tiling* tiling) { return tiling != nullptr && tiling->is_manual; }
inline bool is_whole(const Tiling* tiling) { return tiling == nullptr || tiling->is_whole(); }
inline Shape tile_shape(const Tiling* tiling, Shape shape) {
  return tiling != nullptr ? tiling->tile_shape(shape) : shape;
}

// Dim i of the result is dim `permutation[i]` of the given.
const Tiling* transposed(const Tiling* tiling, IntSpan permutation);
// With a new first dim.
const Tiling* stacked(const Tiling& tiling, const Split& first);
// For each dim before a reshape, the one after it that can take over its split, or -1.
Ints dims_after_reshape(IntSpan before, IntSpan after);
// Null if the tiles are no blocks of the new shape.
const Tiling* reshaped(const Tiling* tiling, IntSpan before, IntSpan after);

// Null unless `x` has been computed, or was given a tiling. For a recorded value, call it under the
// device's mutex.
const Tiling* tiling_of(const Value& x);
// That of a kParameter or a kRetile.
const Tiling* given_tiling(const Node& node);
// Those whose results each device has of its own. The nodes come after their operands.
std::unordered_set<const Node*> find_manual(std::span<Node* const> nodes);

Value tile(const Value& x, const Tiling* tiling);
// Each device's tile of `x`, as a manual value, and the way back.
Value to_local(const Value& x, const Tiling* tiling);
Value to_global(const Value& local, const Tiling* tiling, IntSpan dims);

}  // namespace lockstep::graph
