// Guesses that a long program which has run twice in a row will run again, and gives it a head
// start. A step reads its arrays in the same order each time, which tells what each will be to the
// program. A scalar is expected to change as it did the last two times, as a random counter does.
//
// Not thread-safe: use it under its device's mutex.
#pragma once

#include "runtime/head_start.h"

namespace lockstep::runtime {

class Forecast {
 public:
  Forecast(const Target& target, LaunchQueue& queue) : target_(target), queue_(queue) {}

  // `value` is what an op has got from a holder, by the nodes that were born from `since` on.
  void on_read(const graph::Value& value, uint64_t since) {
    if (last_.program) follow(value, since);
  }
  // Before the launch is queued. `outputs` are those of its trace.
  void on_cut(const std::shared_ptr<const Program>& program, Launch& launch,
              std::span<const graph::Value> outputs);
  // Forgets the step so far, and frees what was computed for it.
  void drop_step();
  // For whoever waits for the queue.
  void halt() {
    if (head_start_) head_start_->halt();
  }

 private:
  static constexpr int64_t kNone = -1;

  struct Reading {
    std::weak_ptr<graph::Data> contents;
    graph::Shape shape;
    // Of the long program, once that is known.
    int64_t argument = kNone;
  };
  // All from the launch of one long program to that of the next.
  struct Step {
    // Each array once.
    std::vector<Reading> readings;
    // Such as that of a library's look at a mask.
    int short_programs = 0;
    std::shared_ptr<const Program> program;
    std::vector<uint64_t> scalars;
    // Of the scalars, since the step before.
    std::vector<uint64_t> changes;
  };

  void follow(const graph::Value& value, uint64_t since);
  void note(const std::shared_ptr<graph::Data>& contents, graph::Shape shape);
  // Null unless it has been read in this step.
  Reading* reading_of(const std::shared_ptr<graph::Data>& contents);
  void note_short(const Program& program, const Launch& launch,
                  std::span<const graph::Value> outputs);
  void learn(const std::shared_ptr<const Program>& program, const Launch& launch);
  HeadStart::Guess guess_after(const Launch& launch);

  const Target& target_;
  LaunchQueue& queue_;
  Step now_;
  Step last_;
  // Readings are numbered through all steps.
  int64_t first_reading_ = 1;
  std::optional<HeadStart::Guess> guess_;
  std::shared_ptr<HeadStart> head_start_;
  size_t offered_readings_ = 0;
};

}  // namespace lockstep::runtime
