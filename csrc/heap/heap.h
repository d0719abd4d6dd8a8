// Memory for arrays on the host.
//
// A step frees and takes the same memory again and again, and must not pay page faults for it.
// malloc can keep it only in its first arena. A thread cannot ask for that one, and to make all
// threads share it slows the program's own: a tokenizer's by six times.
#pragma once

#include <cstddef>
#include <new>

namespace lockstep::heap {

inline constexpr size_t kAlignment = 64;

// Null if the system refuses.
void* allocate(size_t bytes);
void release(void* data) noexcept;

// From now on large blocks come from huge pages, which are kept when they are freed. Until then all
// come from malloc. A forked child does not get those pages, so that a DataLoader's workers do not
// make the next step copy and split them. It may still release its blocks.
void keep_pages();

// Gives the free ones back to the system, this once.
void shrink();
// What could be had without asking the system.
size_t free_bytes();

template <class T>
struct Allocator {
  using value_type = T;

  Allocator() = default;
  template <class Other>
  explicit Allocator(const Allocator<Other>& /*other*/) {}

  T* allocate(size_t count) {
    void* const data = heap::allocate(count * sizeof(T));
    return data != nullptr ? static_cast<T*>(data) : throw std::bad_alloc();
  }
  void deallocate(T* data, size_t /*count*/) noexcept { release(data); }

  bool operator==(const Allocator&) const = default;
};

}  // namespace lockstep::heap
