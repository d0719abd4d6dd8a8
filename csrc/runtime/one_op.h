// While one exists, this thread's reads and writes are the insides of a single op. A loop among
// them is none of the user's, and is not cut for being one.
#pragma once

namespace lockstep::runtime {

class OneOp {
 public:
  OneOp() { ++depth; }
  OneOp(const OneOp&) = delete;
  OneOp& operator=(const OneOp&) = delete;
  ~OneOp() { --depth; }

  static bool is_open() { return depth > 0; }

 private:
  static inline constinit thread_local int depth = 0;
};

}  // namespace lockstep::runtime
