#include "collectives/job.h"

#include <pthread.h>

#include "runtime/process.h"

namespace lockstep::collectives {
namespace {

// Never freed, since threads may be using it as the process exits.
std::atomic<transport::Transport*> current{nullptr};

std::atomic<std::chrono::milliseconds> timeout_setting{std::chrono::minutes(30)};

void forget_in_child() {
  if (transport::Transport* inherited = current.exchange(nullptr)) inherited->close_sockets();
}

}  // namespace

void join(transport::Placement place, std::unique_ptr<transport::Wire> wire,
          const transport::Interrupt& interrupt) {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, forget_in_child);
  if (runtime::Device* device = runtime::running_device();
      device != nullptr && current != nullptr) {
    device->submit_effects();
    device->wait_until_idle();
  }
  const std::string activity = "the start of the job";
  const transport::Patience patience(place.rank, activity, default_timeout(), interrupt);
  current = new transport::Transport(std::move(place), std::move(wire), patience);
}

void fail_job(const std::string& reason) {
  transport::Transport* joined = current;
  // With no peers, later calls cannot pair up wrongly.
  if (joined != nullptr && joined->placement().world_size > 1) joined->fail(reason);
}

void leave_job() {
  if (transport::Transport* joined = current) joined->leave();
}

transport::Transport& job_transport() {
  if (transport::Transport* joined = current) return *joined;
  throw transport::Error(
      "this process has not joined a job. A forked child cannot use its parent's process group.");
}

std::chrono::milliseconds default_timeout() { return timeout_setting; }

void set_default_timeout(std::chrono::milliseconds timeout) { timeout_setting = timeout; }

}  // namespace lockstep::collectives
