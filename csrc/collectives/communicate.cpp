#include "collectives/communicate.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include "collectives/job.h"
#include "collectives/journal.h"
#include "collectives/native/calls.h"
#include "collectives/side_calls.h"
#include "runtime/diagnosis/events.h"
#include "runtime/process.h"
#include "tensor/copies.h"
#include "tensor/values.h"

namespace lockstep::collectives {
namespace {

using at::Tensor;
using at::TensorList;
using transport::Call;

class QueuedTask final : public Pending {
 public:
  QueuedTask(std::string description, std::function<int()> task)
      : description_(std::move(description)),
        task_(runtime::device().submit_host_task(
            [peer = peer_, task = std::move(task)] { *peer = task(); })) {}

  bool is_done() override {
    return task_.outcome.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  int wait(Timeout timeout) override {
    TORCH_CHECK(!timeout || task_.outcome.wait_for(*timeout) == std::future_status::ready,
                "the wait for ", description_, " timed out after ", timeout->count(), " ms");
    runtime::device().wait(task_);
    return *peer_;
  }

 private:
  std::string description_;
  std::shared_ptr<int> peer_ = std::make_shared<int>();
  runtime::Device::HostTask task_;
};

class Finished final : public Pending {
 public:
  explicit Finished(int peer) : peer_(peer) {}

  bool is_done() override { return true; }
  int wait(Timeout /*timeout*/) override { return peer_; }

 private:
  int peer_;
};

transport::Stream bytes_of(const std::vector<Tensor>& contiguous) {
  transport::Stream stream;
  for (const Tensor& tensor : contiguous)
    stream.append({static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()});
  return stream;
}

bool is_plain(const Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

std::shared_ptr<Pending> start(const Call& call, bool is_aside, std::function<int()> task) {
  if (is_aside) return run_aside(call, std::move(task));
  follow_side_calls(call);
  return std::make_shared<QueuedTask>(call.description, std::move(task));
}

bool is_from_second_thread(const Call& call) { return call.group != 0 && !is_leading_thread(); }

std::shared_ptr<Pending> queue(const Call& call, TensorList inputs, TensorList outputs,
                               bool is_aside) {
  const c10::InferenceMode no_autograd;
  std::vector<Tensor> sent;
  for (const Tensor& input : inputs) {
    // Writing one part of an output must not change a part of the input that is yet to be sent.
    const bool is_overwritten =
        !call.is_in_place() && std::ranges::any_of(outputs, [&](const Tensor& output) {
          return output.is_alias_of(input);
        });
    sent.push_back(is_plain(input) && !is_overwritten
                       ? input.tensor_data()
                       : at::empty(input.sizes(), input.scalar_type()).copy_(input));
  }
  std::vector<Tensor> targets;
  std::vector<Tensor> received;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& target = targets.emplace_back(outputs[i].tensor_data());
    if (call.is_in_place()) {
      received.push_back(sent[i]);
    } else {
      received.push_back(is_plain(target) ? target
                                          : at::empty(target.sizes(), target.scalar_type()));
    }
  }
  return start(call, is_aside, [call, sent, received, targets, is_aside] {
    const c10::InferenceMode also_here;
    const int peer = run_on_transport(call, bytes_of(sent), bytes_of(received), !is_aside);
    for (size_t i = 0; i < targets.size(); ++i) {
      if (!is_plain(targets[i])) targets[i].copy_(received[i]);
    }
    return peer;
  });
}

// Through CPU copies: for a device whose programs cannot call the host, for a second thread, or to
// learn a sender.
std::shared_ptr<Pending> stage(const Call& call, TensorList inputs, TensorList outputs) {
  const runtime::events::ReadingFor cause("a collective that goes through the host");
  const std::vector<Tensor> sent = tensor::to_cpu(inputs);
  std::vector<Tensor> received;
  for (const Tensor& output : outputs) {
    received.push_back(call.is_in_place() ? sent[received.size()]
                                          : at::empty(output.sizes(), output.scalar_type()));
  }
  const int peer = queue(call, sent, received, is_from_second_thread(call))->wait({});
  const c10::InferenceMode no_autograd;
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i].tensor_data().copy_(received[i]);
  return std::make_shared<Finished>(peer);
}

}  // namespace

void check_tensors(const Call& call, TensorList inputs, TensorList outputs) {
  const Tensor& first = inputs.empty() ? outputs.front() : inputs.front();
  for (const TensorList tensors : {inputs, outputs}) {
    for (const Tensor& tensor : tensors) {
      TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == at::kStrided, call.description,
                                  ": the xla backend takes dense tensors, not ", tensor.layout());
      TORCH_CHECK(tensor.device() == first.device() &&
                      (tensor.device() == tensor::current_device() || tensor.is_cpu()),
                  call.description, ": the tensors must all be on ", tensor::current_device(),
                  " or all on the CPU, but got ", tensor::describe(first), " and ",
                  tensor::describe(tensor));
    }
  }
  for (const Tensor& output : outputs) at::assert_no_internal_overlap(output);
}

std::shared_ptr<Pending> communicate(const Call& call, TensorList inputs, TensorList outputs) {
  check_tensors(call, inputs, outputs);
  if (call.is_in_place() && call.members.size() == 1) return nullptr;
  const bool is_on_host = (inputs.empty() ? outputs : inputs).front().is_cpu();
  journal::note_call(call.description, !is_on_host);
  if (is_native_replica()) {
    native::communicate(call, inputs, outputs);
    return nullptr;
  }
  if (is_on_host) return queue(call, inputs, outputs, call.group != 0);
  if (call.peer != transport::kAnyRank && !is_from_second_thread(call)) {
    follow_side_calls(call);
    if (transport_hook(call, inputs, outputs)) return nullptr;
  }
  return stage(call, inputs, outputs);
}

std::shared_ptr<Pending> meet(const Call& call) {
  journal::note_call(call.description, false);
  const bool is_aside = is_from_second_thread(call);
  return start(call, is_aside,
               [call, is_aside] { return run_on_transport(call, {}, {}, !is_aside); });
}

}  // namespace lockstep::collectives
