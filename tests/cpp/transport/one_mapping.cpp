// Ranks are threads here, and each would map the shared memory at an address of its own.
// ThreadSanitizer follows addresses, so it sees their accesses meet only if they share one mapping.

#include <sys/mman.h>
#include <sys/stat.h>

#include <map>
#include <mutex>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names.
extern "C" {

void* __real_mmap(void* hint, size_t bytes, int protection, int flags, int file, off_t offset);

void* __wrap_mmap(void* hint, size_t bytes, int protection, int flags, int file, off_t offset) {
  static std::mutex mutex;
  static std::map<std::pair<ino_t, off_t>, void*> mappings;
  struct stat status{};
  fstat(file, &status);
  const std::scoped_lock lock(mutex);
  void*& address = mappings[{status.st_ino, offset}];
  if (address == nullptr) address = __real_mmap(hint, bytes, protection, flags, file, offset);
  return address;
}

int __wrap_munmap(void* /*address*/, size_t /*bytes*/) { return 0; }
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
