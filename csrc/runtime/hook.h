// A place where portable code lets the platform record something in its stead.
//
//   inline constexpr Hook<Value(const Value&)> softmax_hook;    beside the portable code
//   if (Value y = softmax_hook(x)) return y;                    in it
//   platform.specialise(softmax_hook, softmax_by_kernel);       in the platform's folder
#pragma once

#include "runtime/process.h"

namespace lockstep::runtime {

// While it is set, this thread records what any device can run.
inline thread_local bool records_portably = false;

// A platform that can run a graph without a compile would have to compile a loop.
inline bool avoids_loops() { return !records_portably && !platform().suits_loops(); }

// An empty or false result leaves the call to the portable code, and so must have recorded nothing.
template <class Result, class... Parameters>
class Hook<Result(Parameters...)> {
 public:
  Result operator()(Parameters... arguments) const {
    auto* const function = find();
    return function != nullptr ? function(arguments...) : Result();
  }

  bool is_filled() const { return find() != nullptr; }

 private:
  auto* find() const { return records_portably ? nullptr : platform().find(*this); }
};

}  // namespace lockstep::runtime
