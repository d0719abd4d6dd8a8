#include "cpu/memory.h"

#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <string>

#include "heap/heap.h"

namespace lockstep::cpu {
namespace {

// Null while the heap is not followed.
std::atomic<char*> followed_from{nullptr};

char* heap_start(char* end) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.ends_with("[heap]"))
      return end - (reinterpret_cast<uintptr_t>(end) - std::stoull(line, nullptr, 16));
  }
  return end;
}

void advise(char* start, const char* end, int advice) {
  start -= reinterpret_cast<uintptr_t>(start) % getpagesize();
  madvise(start, end - start, advice);
}

// Nothing is touched, so this costs no pages. The volatile keeps the call from being dropped.
bool is_granted(uint64_t bytes) {
  void* const volatile trial = std::malloc(bytes);
  const bool granted = trial != nullptr;
  std::free(trial);
  return granted;
}

}  // namespace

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
  return is_granted(bytes) || is_granted(bytes - std::min(bytes, heap::free_bytes()));
}

double share_of_mappings_used() {
  double most = INFINITY;
  std::ifstream("/proc/sys/vm/max_map_count") >> most;
  std::ifstream maps("/proc/self/maps");
  return static_cast<double>(std::count(std::istreambuf_iterator<char>(maps), {}, '\n')) / most;
}

void keep_freed_memory(bool evaluates) {
  if (evaluates) {
    heap::keep_pages();
  } else {
    mallopt(M_ARENA_MAX, 1);
  }
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, INT_MAX);
  // So that most pages have been advised before they are first touched.
  mallopt(M_TOP_PAD, 128 << 20);
  char* const end = static_cast<char*>(sbrk(0));
  followed_from = heap_start(end);
  follow_heap();
  // The holes that importing torch has left are used first. Older kernels refuse this.
  constexpr int kCollapse = 25;
  advise(followed_from, end, kCollapse);
}

// From the start, since the heap may have shrunk and grown again.
void follow_heap() {
  static std::atomic<char*> last_end{nullptr};
  char* const end = static_cast<char*>(sbrk(0));
  if (followed_from == nullptr || last_end == end) return;
  last_end = end;
  advise(followed_from, end, MADV_HUGEPAGE);
}

void release_freed_memory() {
  heap::shrink();
  malloc_trim(0);
}

}  // namespace lockstep::cpu
