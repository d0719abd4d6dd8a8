#include "transport/shared_area.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace lockstep::transport {

// std::atomic's own wait works within one process only.
void Doorbell::ring() {
  if (!sleeping_) return;
  ++rings_;
  syscall(SYS_futex, &rings_, FUTEX_WAKE, 1);
}

void Doorbell::sleep(uint32_t rings, std::chrono::milliseconds limit) {
  const timespec timeout{.tv_nsec = std::chrono::nanoseconds(limit).count()};
  syscall(SYS_futex, &rings_, FUTEX_WAIT, rings, &timeout);
}

}  // namespace lockstep::transport
