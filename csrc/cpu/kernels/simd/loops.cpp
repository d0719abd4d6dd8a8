#include "cpu/kernels/simd/loops.h"

#include "cpu/kernels/simd/numbers.h"
#include "cpu/kernels/simd/tiles.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// As of interleaved pairs, or of a picture's colours. With a known step, whole vectors are read.
template <int64_t kStep, class T>
void take_every(T* __restrict to, const T* __restrict from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = from[i * kStep];
}

template <class T>
void copy_as(T* to, Steps to_steps, const T* from, Steps from_steps, int64_t rows,
             int64_t columns) {
  for (; rows > 0; --rows, to += to_steps.row, from += from_steps.row) {
    if (to_steps.column == 1 && from_steps.column == 1) {
#pragma omp simd
      for (int64_t i = 0; i < columns; ++i) to[i] = from[i];
    } else if (to_steps.column == 1 && from_steps.column == 0) {
      std::fill_n(to, columns, *from);
    } else if (to_steps.column == 1 && from_steps.column == -1) {
      std::reverse_copy(from + 1 - columns, from + 1, to);
    } else if (to_steps.column == 1 && from_steps.column == 2) {
      take_every<2>(to, from, columns);
    } else if (to_steps.column == 1 && from_steps.column == 3) {
      take_every<3>(to, from, columns);
    } else if (to_steps.column == 1 && from_steps.column == 4) {
      take_every<4>(to, from, columns);
    } else {
#pragma GCC unroll 4
      for (int64_t i = 0; i < columns; ++i) to[i * to_steps.column] = from[i * from_steps.column];
    }
  }
}

// For 16-bit elements, of which `from` has contiguous columns and `to` contiguous rows.
void transpose_shorts(uint16_t* to, int64_t row_step, const uint16_t* from, int64_t column_step,
                      int64_t rows, int64_t columns) {
  constexpr int64_t kSide = 8;
  using Line [[gnu::vector_size(kSide * sizeof(uint16_t))]] = uint16_t;
  const int64_t height = rows / kSide * kSide;
  const int64_t width = columns / kSide * kSide;
  for (int64_t column = 0; column < width; column += kSide) {
    for (int64_t row = 0; row < height; row += kSide) {
      std::array<Line, kSide> lines;
#pragma GCC unroll 8
      for (int64_t i = 0; i < kSide; ++i)
        std::memcpy(&lines[i], from + ((column + i) * column_step) + row, sizeof(Line));
#pragma GCC unroll 3
      for (int round = 0; round < 3; ++round) {
        const std::array<Line, kSide> last = lines;
#pragma GCC unroll 4
        for (int64_t i = 0; i < kSide / 2; ++i) {
          lines[2 * i] = __builtin_shufflevector(last[i], last[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
          lines[(2 * i) + 1] =
              __builtin_shufflevector(last[i], last[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
        }
      }
#pragma GCC unroll 8
      for (int64_t i = 0; i < kSide; ++i)
        std::memcpy(to + ((row + i) * row_step) + column, &lines[i], sizeof(Line));
    }
  }
  const auto copy_rest = [&](int64_t row, int64_t column, int64_t end_of_rows) {
    copy_as(to + (row * row_step) + column, {row_step, 1}, from + (column * column_step) + row,
            {1, column_step}, end_of_rows - row, columns - column);
  };
  copy_rest(0, width, height);
  copy_rest(height, 0, rows);
}

void copy(std::byte* to, Steps to_steps, const std::byte* from, Steps from_steps, int64_t rows,
          int64_t columns, int64_t element_bytes) {
  const bool transposes =
      to_steps.column == 1 && from_steps.row == 1 && from_steps.column > 1 && rows >= 4;
  if (transposes && element_bytes == sizeof(uint16_t)) {
    transpose_shorts(reinterpret_cast<uint16_t*>(to), to_steps.row,
                     reinterpret_cast<const uint16_t*>(from), from_steps.column, rows, columns);
    return;
  }
  if (transposes && element_bytes == sizeof(float)) {
    transpose(reinterpret_cast<const float*>(from), from_steps.column, columns, rows,
              [&](int64_t row) { return reinterpret_cast<float*>(to) + (row * to_steps.row); });
    return;
  }
  with_size(element_bytes, [&]<class T>(T) {
    copy_as(reinterpret_cast<T*>(to), to_steps, reinterpret_cast<const T*>(from), from_steps, rows,
            columns);
  });
}

void count(int64_t* to, int64_t first, Steps steps, int64_t rows, int64_t columns) {
  for (; rows > 0; --rows, to += columns, first += steps.row) {
    for (int64_t i = 0; i < columns; ++i) to[i] = first + (i * steps.column);
  }
}

void add_steps(std::span<int64_t> offsets, const int64_t* indices, int64_t last, int64_t stride,
               bool clamps) {
#pragma omp simd
  for (size_t i = 0; i < offsets.size(); ++i) {
    const int64_t index = indices[i];
    const int64_t above = index < 0 ? 0 : index;
    const int64_t nearest = above > last ? last : above;
    const int64_t moved = Add()(offsets[i], nearest * stride);
    offsets[i] = clamps | ((nearest == index) & (offsets[i] != kNowhere)) ? moved : kNowhere;
  }
}

}  // namespace

const Loops& loops() {
  static const Loops kLoops{elementwise_loop,  compare_loop, transcendental_loop,
                            round_to_bfloat16, links_of,     link_through_loop(),
                            run_chain,         folds,        scatter_loop,
                            add_indexed_rows,  copy,         count,
                            add_steps};
  return kLoops;
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
