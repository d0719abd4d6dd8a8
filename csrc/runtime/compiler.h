// The programs of a process, which its devices share, and the tier in which each run takes place.
// Thread-safe.
#pragma once

#include "runtime/program_cache.h"

namespace lockstep::runtime {

class Compiler {
 public:
  explicit Compiler(const Platform& platform) : platform_(platform) {}

  const Platform& platform() const { return platform_; }

  struct Choice {
    std::shared_ptr<const Program> program;
    Tier tier;
    bool is_new;
  };
  // For a run on that device. It takes the trace's key, and returns at once: the program may still
  // be compiling. The tier follows from the runs so far, and never from the clock.
  Choice choose(graph::Trace& trace, int device);

  // These two take a program's number, and return nothing if it has been forgotten.
  std::string describe_difference(int64_t number);
  std::string stablehlo(int64_t number);

  bool has_compiled(const Program& program) const {
    return queue_.is_finished(program.compile_ticket);
  }
  // Waits for its compile, and says so if that is long.
  void wait(const Program& program, const InterruptCheck& check_interrupt = {}) const;
  // Waits for the programs that have no other tier.
  void wait_for_foreground(const InterruptCheck& check_interrupt) const {
    queue_.wait(last_in_foreground_, check_interrupt);
  }
  // Whether any compiler has work. It takes no lock, so a forked child may ask.
  static bool is_any_busy();

 private:
  using Entry = ProgramCache::Entry;

  Entry& admit(graph::Trace& trace, ProgramCache::History history);
  Tier earn(Entry& entry, int device);
  bool make_room_to_promote(const Entry& entry);
  void start_compile(const std::shared_ptr<Program>& program);
  void relieve_crowding();
  // The program with that number, and then older ones by recency.
  std::vector<std::shared_ptr<const Program>> back_from(int64_t number, size_t most);

  const Platform& platform_;
  std::mutex mutex_;
  ProgramCache cache_;
  int64_t program_count_ = 0;
  std::atomic<TaskQueue::Ticket> last_in_foreground_{0};
  mutable std::atomic<int64_t> last_announced_{0};
  // Compiling has its own thread, so that it overlaps recording and running, and can be left
  // behind.
  TaskQueue queue_{"xla-compile"};
};

}  // namespace lockstep::runtime
