// Memory for the small, short-lived objects of a graph. A step makes and frees thousands, and
// malloc's work of merging and splitting them again took a quarter of a small model's step.
#pragma once

#include <cstddef>

namespace lockstep::graph {

// Each thread keeps a bounded number of the blocks that it freed, and hands those out first.
void* take_block(size_t bytes);
void return_block(void* block, size_t bytes) noexcept;

template <class T>
struct Recycler {
  using value_type = T;

  Recycler() = default;
  template <class Other>
  explicit Recycler(const Recycler<Other>& /*other*/) {}

  T* allocate(size_t count) { return static_cast<T*>(take_block(count * sizeof(T))); }
  void deallocate(T* block, size_t count) noexcept { return_block(block, count * sizeof(T)); }

  bool operator==(const Recycler&) const = default;
};

}  // namespace lockstep::graph
