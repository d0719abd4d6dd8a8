// File descriptors and mappings that free themselves.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

namespace lockstep::transport {

// Returns `result`, or throws an Error that names `action` and errno if it is negative.
long check_system(long result, const char* action);

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(long number) : number_(static_cast<int>(number)) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }
  // The caller now closes it.
  int release() { return std::exchange(number_, -1); }

 private:
  int number_ = -1;
};

// Zeroed memory with no name. It takes no room in /dev/shm, only those who are handed the
// descriptor can open it, and it goes away with its last user, however that ends.
Descriptor create_memory(size_t bytes);

struct Unmap {
  size_t bytes;
  void operator()(std::byte* address) const noexcept;
};
using Mapping = std::unique_ptr<std::byte, Unmap>;

Mapping map_memory(const Descriptor& memory, size_t bytes, size_t offset = 0);

}  // namespace lockstep::transport
