// Several elementwise nodes as one pass over memory. Each is applied to a tile that is small enough
// to stay in the cache until the next, or in a chain to a piece of the tile. Nothing is contracted
// or reordered, so the bits are those that the nodes would give one by one.
#pragma once

#include <algorithm>
#include <bit>

#include "cpu/evaluator/axes.h"
#include "cpu/kernels/loops.h"

namespace lockstep::cpu::evaluator {

using kernels::Instruction;

// Its value is the last instruction's, or else that of its one leaf. The first registers are the
// leaves'.
struct Formula {
  bool is_chain() const { return !instructions.empty() && instructions.front().link != nullptr; }
  // In elements.
  int64_t tile_size() const {
    // Most of its registers hold only a piece.
    if (is_chain()) return 2048;
    constexpr int64_t kCacheBytes = 24 << 10;
    return std::clamp<int64_t>(
        std::bit_floor(static_cast<uint64_t>(kCacheBytes / register_count / widest_bytes)), 256,
        1024);
  }

  std::span<const Instruction> instructions;
  uint8_t register_count = 1;
  uint8_t widest_bytes = 1;
  // Of more registers, which point at memory for the slow loops to fetch as they go.
  uint8_t fetched_count = 0;
};

// Whether tiles of one row are the faster, because those of more would have to be packed.
bool suits_single_rows(const Axis& rows, const Axis& columns, int64_t width);

// A thread may have one at a time.
class TileComputer {
 public:
  // No tile has more than `most` elements.
  TileComputer(const kernels::Loops& loops, const Formula& formula, std::span<const Strided> leaves,
               const Axis& rows, const Axis& columns, int64_t most);

  // Returns the tile's values row by row. The last instruction puts them into `out`, if that is
  // given.
  const std::byte* compute(IntSpan offsets, int64_t height, int64_t width,
                           std::byte* out = nullptr);

  // Memory that will soon be waited for, and that nothing has fetched yet: the next tile of `out`,
  // and then of each leaf. The processor alone fetches none of it during long arithmetic.
  std::byte* take_ahead();

 private:
  struct Leaf {
    const Strided* array;
    int64_t element_bytes;
    kernels::Steps steps;
    // What its register holds.
    int64_t offset = 0;
    int64_t height = 0;
    int64_t width = 0;
  };

  std::byte* load(size_t index, int64_t offset, int64_t height, int64_t width);
  std::byte* memory_of(size_t index) const { return memory_ + (index * register_bytes_); }

  const kernels::Loops& loops_;
  const Formula& formula_;
  std::vector<Leaf, graph::Recycler<Leaf>> leaves_;
  std::vector<kernels::Register, graph::Recycler<kernels::Register>> registers_;
  size_t register_bytes_;
  std::byte* memory_;
  // For `take_ahead`.
  std::byte* unfetched_out_ = nullptr;
  size_t unfetched_leaf_ = 0;
  int64_t tile_size_ = 0;
};

}  // namespace lockstep::cpu::evaluator
