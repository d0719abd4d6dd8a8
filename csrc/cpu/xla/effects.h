// What a compiled program adds to the kernels that have an effect, such as its collectives.
#pragma once

#include <mutex>

#include "cpu/kernels/call.h"
#include "graph/function.h"
#include "runtime/executable.h"

namespace lockstep::cpu {

// Tells each such call whether the program has something to compute while the call waits.
graph::Function mark_overlaps(const graph::Function& function);
// For the kernel, whose own parameters are the words before this one.
inline bool has_other_work(const kernels::Call& call) { return call.parameters.back() != 0; }

// Reports a check that has failed at once, so that no peer gets numbers made from a clamped index.
class Guards {
 public:
  // It must make the effects that follow fail.
  using StopEffects = std::function<void(const std::string& reason)>;

  Guards(const pjrt::Plugin& plugin, StopEffects stop_effects);

  // A graph::Guard.
  static graph::Value record(const graph::op::Check& check, const graph::Value& extremes,
                             const graph::Value& token);
  // Makes a run that a guard has stopped fail with the guard's verdict.
  std::unique_ptr<runtime::Executable> watch(std::unique_ptr<runtime::Executable> executable);
  // What a guard found since the last call, if anything.
  std::exception_ptr take_verdict();

 private:
  void inspect(const kernels::Call& call);

  StopEffects stop_effects_;
  std::mutex mutex_;
  std::exception_ptr verdict_;
};

}  // namespace lockstep::cpu
