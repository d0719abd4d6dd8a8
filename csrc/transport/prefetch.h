// A message comes from main memory or from another core's cache. A core's own prefetcher stops at
// every page, and so leaves a loop over either waiting.
#pragma once

#include <cstddef>

namespace lockstep::transport {

inline constexpr size_t kCacheLine = 64;

// Call this once for each cache line that a loop reads. It is harmless past the end of a buffer.
inline void prefetch_ahead_of(const void* line) {
  constexpr size_t kDistance = 2048;
  constexpr int kIntoL2 = 2;
  __builtin_prefetch(static_cast<const std::byte*>(line) + kDistance, 0, kIntoL2);
}

}  // namespace lockstep::transport
