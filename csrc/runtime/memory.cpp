#include "runtime/memory.h"

#include <sys/resource.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <cstdlib>

namespace lockstep::runtime {

uint64_t host_memory_bytes() {
  struct sysinfo machine{};
  rlimit addresses{.rlim_cur = RLIM_INFINITY};
  getrlimit(RLIMIT_AS, &addresses);
  if (sysinfo(&machine) != 0) return addresses.rlim_cur;
  return std::min<uint64_t>((machine.totalram + machine.totalswap) * machine.mem_unit,
                            addresses.rlim_cur);
}

bool can_allocate(uint64_t bytes) {
  if (bytes > host_memory_bytes()) return false;
  // Nothing is touched, so this costs no pages. The volatile keeps the call from being dropped.
  void* const volatile trial = std::malloc(bytes);
  const bool granted = trial != nullptr;
  std::free(trial);
  return granted;
}

}  // namespace lockstep::runtime
