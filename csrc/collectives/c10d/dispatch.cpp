// Routes torch.distributed's ops, which core defines for a fixed list of devices without xla.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include "runtime/process.h"

namespace lockstep::collectives {
namespace {

using c10::DispatchKey;
using c10d::ProcessGroup;

bool is_group(const c10::IValue& argument) {
  return argument.isCustomClass() &&
         argument.toObjectRef().type() ==
             c10::getCustomClassType<c10::intrusive_ptr<ProcessGroup>>();
}

bool serves(const ProcessGroup& group, c10::DeviceType type) {
  return std::ranges::count(group.getDeviceTypes(), type, &c10::Device::type) > 0;
}

// The CPU kernel only unpacks the arguments and calls the group's CPU backend.
void call_xla_backend(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (c10::IValue& argument : std::span(*stack).last(op.schema().arguments().size())) {
    if (!is_group(argument)) continue;
    const auto group = argument.toCustomClass<ProcessGroup>();
    TORCH_CHECK(
        serves(*group, at::kXLA), op.schema().name(), ": this process group (",
        group->getBackendName(),
        ") cannot take xla tensors. Make it with backend='xla', or move the tensors to the CPU.");
    const auto backend = group->getBackend(at::kXLA);
    if (serves(*group, at::kCPU) && group->getBackend(at::kCPU) == backend) continue;
    auto stand_in = c10::make_intrusive<ProcessGroup>(group->getRank(), group->getSize());
    stand_in->setBackend(at::kCPU, ProcessGroup::BackendType::CUSTOM, backend);
    argument = c10::IValue(std::move(stand_in));
  }
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

// A call on another backend may block on a peer that is waiting for a collective which this rank
// has only recorded.
void submit_effects_first(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                          torch::jit::Stack* stack) {
  runtime::Device* device = runtime::running_device();
  if (device != nullptr && !keys.has(DispatchKey::XLA) && !keys.has(DispatchKey::Meta))
    device->submit_effects();
  op.redispatchBoxed(
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect),
      stack);
}

template <class Register>
void for_each_collective(const Register& register_op) {
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    if (op.name.starts_with("c10d::") && op.name != "c10d::check_for_nan")
      register_op(c10::toString(op).c_str());
  }
}

// DDP times the host's side of a backward pass, which here is only the recording.
class NoTimer final : public c10d::Timer {
 public:
  explicit NoTimer(c10::Device /*device*/) {}

  std::optional<int64_t> measureDifference(Event /*start*/, Event /*end*/) override {
    return std::nullopt;
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(c10d, XLA, library) {
  for_each_collective([&](const char* name) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&call_xla_backend>());
  });
  c10d::TimerRegistry()->Register(
      c10::DeviceType::XLA, [](c10::Device device) { return std::make_unique<NoTimer>(device); });
}

TORCH_LIBRARY_IMPL(c10d, BackendSelect, library) {
  for_each_collective([&](const char* name) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&submit_effects_first>());
  });
}

}  // namespace lockstep::collectives
