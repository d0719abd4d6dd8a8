#include "cpu/kernels/simd/loops.h"

#include "cpu/kernels/simd/numbers.h"
#include "cpu/kernels/simd/tiles.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

template <class T>
void copy_as(T* to, Steps to_steps, const T* from, Steps from_steps, int64_t rows,
             int64_t columns) {
  for (; rows > 0; --rows, to += to_steps.row, from += from_steps.row) {
    if (to_steps.column == 1 && from_steps.column == 1) {
#pragma omp simd
      for (int64_t i = 0; i < columns; ++i) to[i] = from[i];
    } else if (to_steps.column == 1 && from_steps.column == 0) {
      std::fill_n(to, columns, *from);
    } else {
      for (int64_t i = 0; i < columns; ++i) to[i * to_steps.column] = from[i * from_steps.column];
    }
  }
}

void copy(std::byte* to, Steps to_steps, const std::byte* from, Steps from_steps, int64_t rows,
          int64_t columns, int64_t element_bytes) {
  if (element_bytes == sizeof(float) && to_steps.column == 1 && from_steps.row == 1 &&
      from_steps.column > 1 && rows >= 4) {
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

}  // namespace

const Loops& loops() {
  static constexpr Loops kLoops{elementwise_loop, compare_loop, folds, copy, count};
  return kLoops;
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
