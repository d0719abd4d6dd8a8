// The programs of a process, which its devices share. Thread-safe.
#pragma once

#include "runtime/program_cache.h"

namespace lockstep::runtime {

class Compiler {
 public:
  explicit Compiler(Platform platform);

  const Platform& platform() const { return platform_; }

  // Returns at once. The program may still be compiling.
  std::shared_ptr<const Program> find(graph::Key key);

  void wait(const Program& program, const InterruptCheck& check_interrupt = {}) const {
    queue_.wait(program.compiled, check_interrupt);
  }
  void wait_until_idle(const InterruptCheck& check_interrupt) const {
    queue_.wait(queue_.last_pushed(), check_interrupt);
  }

 private:
  const Platform platform_;
  std::mutex mutex_;
  ProgramCache cache_;
  int64_t program_count_ = 0;
  // Compiling has its own thread so that it overlaps the running program and can be interrupted.
  JobQueue queue_{"xla-compile"};
};

}  // namespace lockstep::runtime
