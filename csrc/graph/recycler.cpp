#include "graph/recycler.h"

#include <array>
#include <new>
#include <utility>

namespace lockstep::graph {
namespace {

constexpr size_t kGrain = 32;
constexpr size_t kSizeClasses = 8;
constexpr size_t kMostKeptBytes = size_t{32} << 20;

struct Block {
  Block* next;
};

struct Shelves {
  std::array<Block*, kSizeClasses> first;
  size_t room;
};

// Trivial, so that it is still there for what is freed after the thread's destructors have run.
constinit thread_local Shelves shelves{};

// A thread keeps blocks only from its first allocation until it ends.
struct Keeper {
  Keeper() { shelves.room = kMostKeptBytes; }
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;
  ~Keeper() {
    shelves.room = 0;
    for (Block*& block : shelves.first) {
      while (block != nullptr) ::operator delete(std::exchange(block, block->next));
    }
  }
};

size_t class_of(size_t bytes) { return (bytes - 1) / kGrain; }

size_t bytes_of(size_t size_class) { return (size_class + 1) * kGrain; }

}  // namespace

void* take_block(size_t bytes) {
  const size_t size_class = class_of(bytes);
  if (size_class >= kSizeClasses) return ::operator new(bytes);
  Block*& first = shelves.first[size_class];
  if (first == nullptr) {
    thread_local const Keeper keeper;
    return ::operator new(bytes_of(size_class));
  }
  shelves.room += bytes_of(size_class);
  // A step's arrays have pushed the shelves out of the cache since the last one was recorded. Null
  // would cost a walk of the page tables.
  if (first->next != nullptr) __builtin_prefetch(first->next, 1);
  return std::exchange(first, first->next);
}

void return_block(void* block, size_t bytes) noexcept {
  const size_t size_class = class_of(bytes);
  if (size_class >= kSizeClasses || shelves.room < bytes_of(size_class)) {
    ::operator delete(block);
    return;
  }
  shelves.room -= bytes_of(size_class);
  shelves.first[size_class] = new (block) Block{shelves.first[size_class]};
}

}  // namespace lockstep::graph
