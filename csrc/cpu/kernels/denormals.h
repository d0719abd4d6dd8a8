// Whether a thread takes the tiniest floats for zero. The plugin's threads do, and others may not.
#pragma once

#include <pmmintrin.h>

#include <cstdint>

namespace lockstep::cpu::kernels {

enum class Denormals : uint16_t {
  kKept = 0,
  kFlushed = _MM_FLUSH_ZERO_MASK | _MM_DENORMALS_ZERO_MASK
};

// Makes results independent of the thread that computes them.
class DenormalsScope {
 public:
  explicit DenormalsScope(Denormals denormals) {
    _mm_setcsr((before_ & ~kBits) | static_cast<unsigned>(denormals));
  }
  DenormalsScope(const DenormalsScope&) = delete;
  DenormalsScope& operator=(const DenormalsScope&) = delete;
  ~DenormalsScope() { _mm_setcsr(before_); }

  static Denormals current() {
    return (_mm_getcsr() & kBits) == 0 ? Denormals::kKept : Denormals::kFlushed;
  }

 private:
  static constexpr auto kBits = static_cast<unsigned>(Denormals::kFlushed);

  unsigned before_ = _mm_getcsr();
};

}  // namespace lockstep::cpu::kernels
