#include "runtime/process.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "kernels/vectorised.h"
#include "runtime/memory.h"
#include "runtime/scalars.h"

namespace lockstep::runtime {
namespace {

// None of these is ever freed: tensors may outlive static objects.
Hooks* hooks = nullptr;
std::atomic<Compiler*> started{nullptr};
std::array<std::atomic<Device*>, kMostDevices> devices{};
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

Compiler& start() {
  if (forked) {
    throw std::runtime_error(
        "the xla device cannot be used in a process that was forked after its parent had used "
        "it. Start the process with the 'spawn' method, or keep its tensors on the CPU.");
  }
  if (Compiler* compiler = started) return *compiler;
  // This takes the GIL, so it must come before the mutex.
  const Settings settings = hooks->choose_settings();
  const std::scoped_lock lock(start_mutex);
  if (Compiler* compiler = started) return *compiler;

  if (settings.keep_freed_memory) keep_freed_memory();
  Platform platform = open_platform(settings);
  if (platform.has_kernels) {
    hooks->register_host_kernels(platform.client->plugin());
    register_guard_kernel(platform.client->plugin(), hooks->on_effects_failure);
  }
  pthread_atfork(nullptr, nullptr, [] {
    forked = true;
    abandon_arrays();
  });
  started = new Compiler(std::move(platform));
  return *started;
}

}  // namespace

void set_hooks(Hooks new_hooks) { hooks = new Hooks(std::move(new_hooks)); }

int& current_index() {
  constinit thread_local int index = 0;
  return index;
}

Device& device(int index) {
  if (Device* running = running_device(index)) return *running;
  Compiler& compiler = start();
  if (index >= device_count())
    throw std::out_of_range("there is no device xla:" + std::to_string(index));
  const std::scoped_lock lock(start_mutex);
  if (devices.at(index) == nullptr)
    devices.at(index) =
        new Device(compiler, index, hooks->check_interrupt, hooks->on_effects_failure);
  return *devices.at(index);
}

int device_count() {
  const size_t count = start().platform().client->addressable_devices().size();
  return static_cast<int>(std::min(count, devices.size() - 1));
}

bool is_started() { return started != nullptr; }

Device* running_device(int index) { return forked ? nullptr : devices.at(index).load(); }

Platform open_platform(const Settings& settings) {
  const pjrt::Plugin plugin = pjrt::Plugin::load(settings.plugin_path);
  const ThreadCountVariable threads(settings.threads);
  const auto client = pjrt::Client::create(plugin, settings.client_options, settings.store);
  if (client->addressable_devices().empty()) {
    throw std::runtime_error("the PJRT plugin " + settings.plugin_path + " found no device");
  }
  std::vector<int> ids;
  for (PJRT_Device* each : client->devices()) ids.push_back(client->id_of(each));
  std::ranges::sort(ids);
  const bool is_host = client->platform() == "cpu";
  const bool has_kernels = is_host && settings.use_kernels;
  if (has_kernels) {
    register_scalar_kernel(plugin);
    kernels::register_vectorised_kernels(plugin, settings.cpu_capability);
  }
  DiskCache cache = settings.disk_cache;
  if (!cache.folder.empty())
    cache.folder += " " + client->kind_of(client->addressable_devices().front());
  return {client,          std::move(ids), is_host, has_kernels, settings.compiler_options,
          std::move(cache)};
}

}  // namespace lockstep::runtime
