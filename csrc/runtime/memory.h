// How much memory the host can give to the CPU's device, and the error for asking too much.
#pragma once

#include <cstdint>
#include <stdexcept>

namespace lockstep::runtime {

class OutOfMemory : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Smaller requests are not worth a check.
inline constexpr int64_t kSurelyFits = int64_t{64} << 20;

// The least of the machine's memory and swap, and this process's address-space limit.
uint64_t host_memory_bytes();

// Whether malloc would grant that much now.
bool can_allocate(uint64_t bytes);

}  // namespace lockstep::runtime
