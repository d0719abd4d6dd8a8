// The state of a thread while it records the body of a loop.
#pragma once

#include "runtime/device.h"

namespace lockstep::tensor {

class OpenLoop {
 public:
  OpenLoop();
  OpenLoop(const OpenLoop&) = delete;
  OpenLoop& operator=(const OpenLoop&) = delete;
  ~OpenLoop() { current = outer_; }

  static const OpenLoop* innermost() { return current; }

  // See graph/body.h.
  const uint64_t since = graph::Node::now();
  // A placeholder for the number of the pass.
  const graph::Value index;
  // A u64 that moves each pass to a stretch of the random stream of its own.
  const graph::Value stream_offset;

 private:
  static inline constinit thread_local const OpenLoop* current = nullptr;

  const OpenLoop* outer_;
  runtime::Uncut uncut_;
};

}  // namespace lockstep::tensor
