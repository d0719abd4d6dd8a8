// Loops over plain runs of elements, from which the evaluator builds every node that is no kernel.
// An element's result never depends on where in a run it lies.
#pragma once

#include <array>
#include <cstddef>
#include <string_view>

#include "graph/operations.h"

namespace lockstep::cpu::kernels {

// `out` may be one of the operands, but must not overlap one otherwise. Those beyond the
// primitive's own are ignored.
using Loop = void (*)(void* out, const void* a, const void* b, const void* c, int64_t count);

// What an instruction does within a chain. Only the instruction set that made it knows its type.
using Link = void (*)();
// By the operand that the last link has just computed. The last of them takes all from memory.
using Links = std::array<Link, 4>;

// A chain takes elements in pieces, of no more than this many.
inline constexpr int64_t kLongestPiece = 128;

// Where an instruction finds a tile of elements, or puts one.
struct Register {
  std::byte* at(int64_t element, int64_t element_bytes) const {
    return tile + ((element & mask) * element_bytes);
  }

  std::byte* tile = nullptr;
  // With 0, each piece of a chain has the start of the tile, which so stays in the nearest cache.
  int64_t mask = 0;
};

// One loop of several.
struct Instruction {
  void run_loop(const Register* registers, int64_t first, int64_t count) const {
    const auto operand = [&](size_t i) {
      return registers[operands[i]].at(first, operand_bytes[i]);
    };
    loop(registers[result].at(first, result_bytes), operand(0), operand(1), operand(2), count);
  }

  Loop loop;
  std::array<uint8_t, 3> operands;
  uint8_t result;

  // The rest is for a chain.
  Link link = nullptr;
  // Those of an element.
  std::array<uint8_t, 3> operand_bytes{};
  uint8_t result_bytes = 0;
  // Else only the next link gets the result.
  bool is_stored = true;
  bool is_last = false;
};

// A reduction deals its terms out to this many lanes in turn, so that its order of work is the same
// whichever way they lie in memory.
inline constexpr int64_t kFoldLanes = 8;

struct Folds {
  // That of a lane.
  graph::DType dtype;
  void (*start)(void* lanes, int64_t count);
  // Terms [count][length] go into lanes [count][kFoldLanes], the first of each row into `lane`.
  // As many are fetched from `ahead`, since each addition waits for the last.
  void (*along)(void* lanes, const void* terms, int64_t count, int64_t length, int64_t lane,
                const void* ahead);
  // Terms [length][count] go into lanes [kFoldLanes][count].
  void (*across)(void* lanes, const void* terms, int64_t count, int64_t length, int64_t lane);
  // Combines each row of `along`'s lanes by halves, and packs the totals at their start.
  void (*finish_along)(void* lanes, int64_t count);
};

// The offset of a term that is dropped.
inline constexpr int64_t kNowhere = INT64_MIN;

// Combines `to[offsets[i]]` with `terms[i]`, for one i after the other.
using ScatterLoop = void (*)(void* to, const void* terms, const int64_t* offsets, int64_t count);

// For one i after the other, a row of the source, times its weight if there are any, is added to
// row `indices[i]` of the table. That is row i, or if there are places, `places[i]` once it is
// clamped.
struct RowSums {
  float* table;
  const float* source;
  int64_t width;
  int64_t source_stride;
  int64_t last_place;
  graph::IntSpan indices;
  const int64_t* places;
  const float* weights;
  int64_t weight_step;
};

// In elements.
struct Steps {
  int64_t row;
  int64_t column;
};

struct Loops {
  // Null if there is no such loop. A select's `operand` is the type that it chooses between.
  Loop (*elementwise)(graph::Primitive primitive, graph::DType operand, graph::DType result);
  Loop (*compare)(graph::Direction direction, graph::DType operand);
  // Those of `elementwise` on f32 that take longer than memory does. As they go, they fetch `count`
  // floats from each of `b` and `c` into the cache, which may be any addresses.
  Loop (*transcendental)(graph::Primitive primitive);
  // Takes f32 to bf16 and back.
  Loop round_to_bfloat16;
  // Null for a loop that does not work in the processor's registers. Its link is then the one that
  // calls it, and neither takes nor passes on a value.
  const Links* (*links_of)(Loop loop);
  Link link_through_loop;
  // Gives the loops' results for the first elements of the tiles, and returns how many those are.
  int64_t (*run_chain)(const Instruction* instructions, const Register* registers, int64_t count);
  Folds (*folds)(graph::Combiner combiner, graph::DType terms);
  ScatterLoop (*scatter)(graph::Combiner combiner, graph::DType terms);
  // Only for the indices from `first` up to `last`.
  void (*add_rows)(RowSums sums, int64_t first, int64_t last);
  void (*copy)(std::byte* to, Steps to_steps, const std::byte* from, Steps from_steps, int64_t rows,
               int64_t columns, int64_t element_bytes);
  // Writes `first + row * steps.row + column * steps.column`, row by row.
  void (*count)(int64_t* to, int64_t first, Steps steps, int64_t rows, int64_t columns);
  // Moves each offset by its index times `stride`. An index that is not within [0, last] is
  // clamped, or else makes the offset kNowhere for good.
  void (*add_steps)(std::span<int64_t> offsets, const int64_t* indices, int64_t last,
                    int64_t stride, bool clamps);

  Loop convert(graph::DType from, graph::DType to) const {
    return elementwise(graph::Primitive::kConvert, from, to);
  }
  Loop combine(graph::Combiner combiner, graph::DType dtype) const;
};

// For `capability`, see vectorised_kernels.
const Loops& vectorised_loops(std::string_view capability);

// On booleans a sum is a maximum, and a product a minimum.
constexpr graph::Combiner as_on_numbers(graph::Combiner combiner, graph::DType dtype) {
  using enum graph::Combiner;
  if (dtype != graph::DType::kBool) return combiner;
  return combiner == kSum || combiner == kMax ? kMax : kMin;
}

namespace baseline {
const Loops& loops();
}
namespace avx2 {
const Loops& loops();
}
namespace avx512 {
const Loops& loops();
}

}  // namespace lockstep::cpu::kernels
