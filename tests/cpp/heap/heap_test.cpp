#include "heap/heap.h"

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <cstdlib>

namespace lockstep::heap {
namespace {

[[noreturn]] void release_with_no_memory_left() {
  keep_pages();
  void* const first = allocate(4096);
  // It keeps the first from joining the top, which would need no record.
  allocate(4096);
  const rlimit nothing{};
  setrlimit(RLIMIT_AS, &nothing);
  for (size_t bytes = 1024; bytes > 0; bytes -= 8) {
    while (::operator new(bytes, std::nothrow) != nullptr) continue;
  }
  release(first);
  std::_Exit(0);
}

TEST(HeapDeathTest, ReleasingABlockNeedsNoMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(release_with_no_memory_left(), ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace lockstep::heap
