// Memory that only grows. Keep one in a thread_local.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "heap/heap.h"

namespace lockstep::heap {

template <class T>
class Scratch {
 public:
  // It starts on a line of the cache, and is good to the end of its last one.
  T* take(int64_t count) {
    const size_t lines = ((count * sizeof(T)) + kAlignment - 1) / kAlignment;
    if (lines > lines_.size()) lines_.resize(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  using Line = std::array<T, kAlignment / sizeof(T)>;

  std::vector<Line, Allocator<Line>> lines_;
};

}  // namespace lockstep::heap
