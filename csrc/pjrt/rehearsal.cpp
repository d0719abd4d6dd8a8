#include "pjrt/rehearsal.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include "pjrt/client.h"

namespace lockstep::pjrt {

std::optional<std::string> rehearse_start(const std::string& plugin_path) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return std::nullopt;
  const pid_t child = fork();
  if (child == 0) {
    dup2(ends[1], STDERR_FILENO);
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    try {
      [[maybe_unused]] const auto client = Client::create(Plugin::load(plugin_path), {}, {});
      _exit(0);
    } catch (const std::exception&) {
      _exit(0);  // The real start reports it.
    }
  }
  close(ends[1]);
  std::string printed;
  std::array<char, 4096> part{};
  for (ssize_t size = 0; (size = TEMP_FAILURE_RETRY(read(ends[0], part.data(), part.size()))) > 0;)
    printed.append(part.data(), size);
  close(ends[0]);
  int status = 0;
  if (child > 0) TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  return status == 0 ? std::nullopt : std::optional(printed);
}

}  // namespace lockstep::pjrt
