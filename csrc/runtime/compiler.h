// The programs of a process, which its devices share. Thread-safe.
#pragma once

#include "runtime/program_cache.h"

namespace lockstep::runtime {

class Compiler {
 public:
  explicit Compiler(const Platform& platform);

  const Platform& platform() const { return platform_; }

  // Returns at once. The program may still be compiling.
  std::shared_ptr<const Program> find(graph::Key key, bool* is_new = nullptr);

  // These two take a program's number, and return nothing if it has been forgotten.
  std::string describe_difference(int64_t number);
  std::string stablehlo(int64_t number);

  void wait(const Program& program) const { queue_.wait(program.prepared); }
  // For the thread that cut the program. It says so if the wait is long.
  void wait_aloud(const Program& program, int64_t op_count,
                  const InterruptCheck& check_interrupt) const;
  void wait_until_idle(const InterruptCheck& check_interrupt) const {
    queue_.wait(queue_.last_pushed(), check_interrupt);
  }

 private:
  // The program with that number, and then older ones by recency.
  std::vector<std::shared_ptr<const Program>> back_from(int64_t number, size_t most);

  const Platform& platform_;
  std::mutex mutex_;
  ProgramCache cache_;
  int64_t program_count_ = 0;
  // Compiling has its own thread so that it overlaps the running program and can be interrupted.
  TaskQueue queue_{"xla-compile"};
};

}  // namespace lockstep::runtime
