// Makes a transport call on tensors. Calls on xla tensors are recorded, those on CPU tensors are
// queued behind them, and so all run in the order they were made. side_calls.h has the exceptions.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "runtime/hook.h"
#include "transport/call.h"

namespace lockstep::collectives {

using Timeout = std::optional<std::chrono::milliseconds>;

// A call whose outputs must not be used before `wait` returns.
class Pending {
 public:
  Pending() = default;
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;
  virtual ~Pending() = default;

  // Whether `wait` would return at once.
  virtual bool is_done() = 0;
  // Returns the call's peer, which for a receive is the sender.
  virtual int wait(Timeout timeout) = 0;
};

void check_tensors(const transport::Call& call, at::TensorList inputs, at::TensorList outputs);

// The message is the elements of `inputs`, end to end, and the reply fills `outputs` likewise. An
// in-place call takes the same tensors as both. Returns null if the outputs may be used at once.
std::shared_ptr<Pending> communicate(const transport::Call& call, at::TensorList inputs,
                                     at::TensorList outputs);

// Lets a platform whose programs can reach the transport record such a call on xla tensors. Other
// platforms' tensors are staged through the host.
inline constexpr runtime::Hook<bool(const transport::Call&, at::TensorList inputs,
                                    at::TensorList outputs)>
    transport_hook;

// A call that moves no data. It runs after the device's earlier work, if this thread leads.
std::shared_ptr<Pending> meet(const transport::Call& call);

}  // namespace lockstep::collectives
