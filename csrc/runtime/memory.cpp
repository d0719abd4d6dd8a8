#include "runtime/memory.h"

#include <sys/resource.h>
#include <sys/sysinfo.h>

#include <algorithm>

namespace lockstep::runtime {

uint64_t host_memory_bytes() {
  struct sysinfo machine{};
  rlimit addresses{.rlim_cur = RLIM_INFINITY};
  getrlimit(RLIMIT_AS, &addresses);
  if (sysinfo(&machine) != 0) return addresses.rlim_cur;
  return std::min<uint64_t>((machine.totalram + machine.totalswap) * machine.mem_unit,
                            addresses.rlim_cur);
}

}  // namespace lockstep::runtime
