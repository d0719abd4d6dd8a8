#include "collectives/job.h"

#include <pthread.h>

#include "collectives/journal.h"
#include "collectives/native/device_peers.h"
#include "collectives/native/thread_peers.h"
#include "runtime/pretence.h"
#include "runtime/process.h"

namespace lockstep::collectives {
namespace {

// Never freed, since threads may be using it as the process exits.
std::atomic<transport::Transport*> current{nullptr};

std::atomic<std::chrono::milliseconds> timeout_setting{std::chrono::minutes(30)};

void forget_in_child() {
  if (transport::Transport* inherited = current.exchange(nullptr)) inherited->close_sockets();
}

std::shared_ptr<runtime::Peers> native_peers() {
  runtime::Device* device = runtime::running_device();
  return device != nullptr ? device->peers() : nullptr;
}

}  // namespace

void join_devices(const std::optional<pjrt::KeyValueStore>& store) {
  if (runtime::platform().settings().pretence) {
    runtime::device().set_peers(runtime::pretence::make_peers());
    return;
  }
  const int count = runtime::device_count();
  const auto threads = make_thread_peers(store ? 0 : count);
  for (int index = 0; index < count; ++index) {
    runtime::Device& device = runtime::device(index);
    const int rank = device.target().rank;
    device.set_peers(store ? make_device_peers(rank, index, *store) : threads.at(rank));
  }
}

void part_devices() {
  for (int index = 0; index < runtime::device_count(); ++index) {
    runtime::Device& device = runtime::device(index);
    if (device.is_idle()) device.set_peers(nullptr);
  }
}

bool is_native_replica() { return native_peers() != nullptr; }

Standing standing() {
  if (!is_native_replica())
    return {job_transport().placement().rank, job_transport().placement().world_size};
  const runtime::Target& target = runtime::device().target();
  return {target.rank, static_cast<int>(target.platform.device_ids().size())};
}

void join(transport::Placement place, transport::Wires wires,
          const transport::Interrupt& interrupt) {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, forget_in_child);
  if (runtime::Device* device = runtime::running_device();
      device != nullptr && current != nullptr) {
    device->submit_effects();
    device->wait_until_idle();
  }
  const std::string activity = "the start of the job";
  const transport::Deadline deadline(place.rank, activity, default_timeout(), interrupt);
  current = new transport::Transport(std::move(place), std::move(wires), deadline);
}

bool has_joined_peers() {
  const transport::Transport* joined = current;
  return joined != nullptr && joined->placement().world_size > 1;
}

void fail_job(const std::string& reason) {
  if (const auto peers = native_peers()) {
    peers->fail(reason);
    return;
  }
  // With no peers, later calls cannot pair up wrongly.
  if (has_joined_peers()) job_transport().fail(reason);
}

void leave_job() {
  if (const auto peers = native_peers()) {
    peers->leave();
  } else if (transport::Transport* joined = current) {
    joined->leave();
  }
}

transport::Transport& job_transport() {
  if (transport::Transport* joined = current) return *joined;
  throw transport::Error(
      "this process has not joined a job. A forked child cannot use its parent's process group.");
}

int run_on_transport(const transport::Call& call, const transport::Stream& input,
                     const transport::Stream& output, bool holds_up_rank) {
  journal::Entry entry(call.description);
  return job_transport().run(call, input, output, {entry.origin(), {}, &entry.met, holds_up_rank});
}

std::vector<std::string> gather_on_transport(const transport::Call& call, std::string_view payload,
                                             transport::Interrupt interrupt) {
  journal::Entry entry(call.description);
  return job_transport().gather_payloads(call, payload,
                                         {entry.origin(), std::move(interrupt), &entry.met});
}

std::chrono::milliseconds default_timeout() { return timeout_setting; }

void set_default_timeout(std::chrono::milliseconds timeout) { timeout_setting = timeout; }

}  // namespace lockstep::collectives
