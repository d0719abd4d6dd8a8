#include "runtime/shards.h"

#include <algorithm>
#include <set>

#include "runtime/target.h"

namespace lockstep::runtime {
namespace {

// Calls `copy` with the places, in the value and in the padded tile, and the length of each
// stretch of bytes that is contiguous in both.
void for_each_stretch(graph::Shape shape, const graph::Tiling& tiling, int64_t rank,
                      const std::function<void(int64_t, int64_t, int64_t)>& copy) {
  const auto [starts, sizes] = tiling.block(shape, rank);
  if (graph::product(sizes) == 0) return;
  const graph::Ints in_value = graph::row_major_strides(shape.dims());
  const graph::Ints in_tile = graph::row_major_strides(tiling.tile_shape(shape).dims());
  int64_t last = shape.rank() - 1;
  while (last > 0 && tiling.splits[last].count == 1) --last;
  const int64_t unit = byte_size(shape.dtype());
  for (int64_t row = 0; row < graph::product(std::span(sizes).first(last)); ++row) {
    int64_t from = starts[last] * in_value[last];
    int64_t to = 0;
    for (int64_t dim = last - 1, rest = row; dim >= 0; rest /= sizes[dim--]) {
      from += (starts[dim] + (rest % sizes[dim])) * in_value[dim];
      to += (rest % sizes[dim]) * in_tile[dim];
    }
    copy(from * unit, to * unit, sizes[last] * in_value[last] * unit);
  }
}

}  // namespace

Shards Shards::cut(const Target& target, graph::Shape shape, const graph::Tiling* tiling,
                   const std::byte* row_major) {
  Shards shards{&target, shape, tiling};
  const graph::Shape padded = tile_shape(tiling, shape);
  const bool is_split = !is_whole(tiling) && !is_manual(tiling);
  for (const auto& [rank, device] : target.members) {
    std::vector<std::byte> tile(is_split ? padded.bytes() : 0);
    if (is_split) {
      for_each_stretch(shape, *tiling, rank, [&](int64_t from, int64_t to, int64_t bytes) {
        std::copy_n(row_major + from, bytes, tile.data() + to);
      });
    }
    shards.buffers.push_back(target.platform.client().upload(
        device, is_split ? tile.data() : row_major, buffer_type(shape.dtype()), padded.dims()));
  }
  return shards;
}

void Shards::join(std::byte* row_major) const {
  if (is_manual(tiling)) {
    throw std::runtime_error("a manual tensor of " + shape.text() +
                             " has a value on each device, and cannot be read as one. Call "
                             "disable_manual_sharding on it first.");
  }
  if (is_whole(tiling)) {
    buffers.front().download({row_major, static_cast<size_t>(shape.bytes())});
    return;
  }
  const graph::Split tiles = tiling->tiles();
  std::set<int64_t> found;
  std::vector<std::byte> tile(tiling->tile_shape(shape).bytes());
  for (size_t i = 0; i < buffers.size(); ++i) {
    const int rank = target->members[i].rank;
    if (!found.insert(tiles.parts[rank]).second) continue;
    buffers[i].download(tile);
    for_each_stretch(shape, *tiling, rank, [&](int64_t to, int64_t from, int64_t bytes) {
      std::copy_n(tile.data() + from, bytes, row_major + to);
    });
  }
  graph::expect(std::ssize(found) == tiles.count, "a value is gathered before it is read", {shape});
}

}  // namespace lockstep::runtime
