#include "runtime/cpu_tuning.h"

#include <malloc.h>

#include <climits>

#include "graph/builder.h"

namespace lockstep::runtime {

pjrt::Options cpu_compiler_options() {
  // With fast min/max, a max-reduce drops NaN.
  return {{"xla_cpu_enable_fast_min_max", false}};
}

graph::Function tune_for_cpu(const graph::Function& function) { return function; }

void keep_freed_memory() {
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, INT_MAX);
  mallopt(M_ARENA_MAX, 1);
}

}  // namespace lockstep::runtime
