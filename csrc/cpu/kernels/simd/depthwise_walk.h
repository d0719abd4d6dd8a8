// The way of a depthwise convolution through its lines, and what it fetches ahead.
#pragma once

#include "cpu/kernels/simd/depthwise_tiles.h"
#include "cpu/kernels/simd/tiles.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

// A run of a tile in one line of the sources.
struct PlacedRun {
  int64_t first_tap;
  int64_t taps;
  // Null for padding.
  std::array<const float*, kMostSources> sources;
};

// Fetches an array in order, a piece for each vector of channels. A tile reads a dozen pixels side
// by side, in which the processor finds no stream to follow.
struct Stream {
  void fetch_piece() {
    for (int64_t i = 0; i < piece; i += kLine) __builtin_prefetch(next + i, 0, 2);
    next += piece;
  }

  const float* next;
  int64_t piece;
};

struct PlacedTile {
  // Calls `visit` with each part of the tile's width, and fetches ahead as it goes.
  template <class Visit>
  [[gnu::always_inline]] void for_each_part(const Visit& visit) {
    along(along_line.width, [&](auto part) __attribute__((always_inline)) {
      sources.fetch_piece();
      targets.fetch_piece();
      visit(part);
    });
  }

  const LineTile& along_line;
  std::span<const PlacedRun> runs;
  int64_t first_target;
  Stream sources, targets;
};

// Calls `visit` with the tiles of all lines, each after the number of its share of `share_count`.
void walk_through(const FloatCall& call, const Geometry& shape, const LineTiles& tiles,
                  const float* sources, const float* targets,
                  const std::function<void(int64_t, const PlacedTile&)>& visit);

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
