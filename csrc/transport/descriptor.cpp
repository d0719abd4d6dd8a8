#include "transport/descriptor.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "transport/call.h"

namespace lockstep::transport {

long check_system(long result, const char* action) {
  if (result >= 0) return result;
  throw Error(std::string("could not ") + action + ": " + std::generic_category().message(errno));
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Descriptor create_memory(size_t bytes) {
  Descriptor memory(check_system(memfd_create("lockstep", MFD_CLOEXEC), "create shared memory"));
  check_system(fchmod(memory.get(), S_IRUSR | S_IWUSR), "protect shared memory");
  check_system(ftruncate(memory.get(), static_cast<off_t>(bytes)), "size shared memory");
  return memory;
}

void Unmap::operator()(std::byte* address) const noexcept { munmap(address, bytes); }

Mapping map_memory(const Descriptor& memory, size_t bytes, size_t offset) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(),
                       static_cast<off_t>(offset));
  check_system(address == MAP_FAILED ? -1 : 0, "map shared memory");
  return {static_cast<std::byte*>(address), Unmap{bytes}};
}

}  // namespace lockstep::transport
