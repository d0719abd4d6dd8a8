#include "runtime/process.h"

#include <pthread.h>

#include <cstdlib>

#include "runtime/cpu_tuning.h"
#include "runtime/scalars.h"

namespace lockstep::runtime {
namespace {

// Neither the hooks nor the device is ever freed: tensors may outlive static objects.
Hooks* hooks = nullptr;
std::atomic<Device*> started{nullptr};
std::atomic<bool> forked{false};
std::mutex start_mutex;

// The CPU plugin takes its thread count from the environment, where ranks that this process
// launches later must not find it.
class ThreadCountVariable {
 public:
  explicit ThreadCountVariable(int threads) : was_set_(std::getenv(kName) != nullptr) {
    if (!was_set_) setenv(kName, std::to_string(threads).c_str(), 1);
  }
  ThreadCountVariable(const ThreadCountVariable&) = delete;
  ThreadCountVariable& operator=(const ThreadCountVariable&) = delete;
  ~ThreadCountVariable() {
    if (!was_set_) unsetenv(kName);
  }

 private:
  static constexpr const char* kName = "PJRT_NPROC";
  bool was_set_;
};

Device& start() {
  // This takes the GIL, so it must come before the mutex.
  const Settings settings = hooks->choose_settings();
  const std::scoped_lock lock(start_mutex);
  if (Device* device = started) return *device;

  if (settings.keep_freed_memory) keep_freed_memory();
  Target target = open_target(settings);
  if (target.is_host) {
    hooks->register_host_kernels(target.client->plugin());
    register_guard_kernel(target.client->plugin(), hooks->on_effects_failure);
  }
  pthread_atfork(nullptr, nullptr, [] {
    forked = true;
    abandon_arrays();
  });
  started = new Device(std::move(target), hooks->check_interrupt, hooks->on_effects_failure);
  return *started;
}

}  // namespace

void set_hooks(Hooks new_hooks) { hooks = new Hooks(std::move(new_hooks)); }

Device& device() {
  if (Device* running = running_device()) return *running;
  if (forked) {
    throw std::runtime_error(
        "the xla device cannot be used in a process that was forked after its parent had used "
        "it. Start the process with the 'spawn' method, or keep its tensors on the CPU.");
  }
  return start();
}

bool is_started() { return started != nullptr; }

Device* running_device() { return forked ? nullptr : started.load(); }

Target open_target(const Settings& settings) {
  const pjrt::Plugin plugin = pjrt::Plugin::load(settings.plugin_path);
  const ThreadCountVariable threads(settings.threads);
  const auto client = pjrt::Client::create(plugin, settings.client_options);
  const auto devices = client->addressable_devices();
  if (devices.empty()) {
    throw std::runtime_error("the PJRT plugin " + settings.plugin_path + " found no device");
  }
  const bool is_host = client->platform() == "cpu";
  if (is_host) register_scalar_kernel(plugin);
  return {client, devices.front(), is_host, settings.disk_cache};
}

}  // namespace lockstep::runtime
