// The contents of a computed value.
#pragma once

#include <atomic>
#include <exception>
#include <memory>

#include "graph/node.h"
#include "runtime/diagnosis/usage.h"
#include "runtime/memory.h"
#include "runtime/task_queue.h"

namespace lockstep::runtime {

// Something that went wrong on the launch thread. It is raised once by whichever read or sync
// comes next, and again by every read of a value that it poisoned.
struct Failure {
  explicit Failure(std::exception_ptr error) : error(std::move(error)) {}

  [[noreturn]] void raise();
  std::string message() const;

  std::exception_ptr error;
  std::atomic<bool> raised{false};
};

// The launch thread fills this in; other threads may look once `ticket` is finished. The failure
// may come while a later program is being launched on the memory.
struct Array final : graph::Data {
  ~Array() override;

  Memory memory;
  // The share is claimed once the memory is there.
  int64_t bytes = 0;
  usage::Share share;
  std::atomic<std::shared_ptr<Failure>> failure;
  TaskQueue::Ticket ticket = 0;
  // The number that its device's Forecast gave it last.
  int64_t reading = 0;
};

inline Array& array(const std::shared_ptr<graph::Data>& data) { return static_cast<Array&>(*data); }

// In a forked child the plugin's threads are gone, so buffers must not be handed back to it.
void abandon_arrays();

}  // namespace lockstep::runtime
