#include "runtime/process.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <map>

#include "runtime/storage.h"

namespace lockstep::runtime {
namespace {

// All that a started process has.
struct Runtime {
  explicit Runtime(std::unique_ptr<Platform> made) : platform(std::move(made)) {}

  const std::unique_ptr<const Platform> platform;
  Compiler compiler{*platform};
  // Each is made at its first use.
  std::array<std::atomic<Device*>, kMostDevices> devices{};
};

// Neither is ever freed: tensors may outlive static objects.
Wiring* wiring = nullptr;
std::atomic<Runtime*> started{nullptr};

std::map<std::string, MakePlatform> platforms;
std::atomic<bool> forked{false};
std::mutex start_mutex;

Runtime& runtime() {
  if (forked) {
    throw std::runtime_error(
        "the xla device cannot be used in a process that was forked after its parent had used "
        "it. Start the process with the 'spawn' method, or keep its tensors on the CPU.");
  }
  // This takes the GIL, so no mutex may be held.
  if (started == nullptr) wiring->start_as_configured();
  return *started;
}

}  // namespace

void set_wiring(Wiring given) { wiring = new Wiring(std::move(given)); }

const InterruptCheck& interrupt_check() { return wiring->check_interrupt; }

void register_platform(const std::string& name, MakePlatform make) { platforms[name] = make; }

void start(const Settings& settings) {
  const std::scoped_lock lock(start_mutex);
  if (started != nullptr) return;
  const std::shared_ptr<const pjrt::Client> client = open_client(settings);
  const auto own =
      platforms.find(settings.pretence ? settings.pretence->platform : client->platform());
  auto made = own != platforms.end() ? own->second(client, settings)
                                     : std::make_unique<Platform>(client, settings);
  if (settings.compiling == Compiling::kNever && !made->evaluates()) {
    throw std::invalid_argument(
        "LOCKSTEP_COMPILE is 'never', but this device has only its compiler. Programs run without "
        "one on the CPU alone, with LOCKSTEP_HOST_KERNELS on.");
  }
  Storage::keeps_tilings = settings.partitions;
  started = new Runtime(std::move(made));
  pthread_atfork(nullptr, nullptr, [] {
    forked = true;
    abandon_arrays();
  });
}

int& current_index() {
  constinit thread_local int index = 0;
  return index;
}

const Platform& platform() { return *runtime().platform; }

Device& device(int index) {
  if (Device* running = running_device(index)) return *running;
  if (index >= device_count())
    throw std::out_of_range("there is no device xla:" + std::to_string(index));
  Runtime& own = runtime();
  const std::scoped_lock lock(start_mutex);
  std::atomic<Device*>& slot = own.devices.at(index);
  if (slot == nullptr)
    slot = new Device(own.compiler, index, wiring->check_interrupt, wiring->on_effects_failure);
  return *slot;
}

int device_count() {
  if (platform().settings().partitions) return 1;
  const size_t count = platform().client().addressable_devices().size();
  return static_cast<int>(std::min<size_t>(count, kMostDevices - 1));
}

bool is_started() { return started != nullptr; }

Device* running_device(int index) {
  Runtime* own = started;
  return forked || own == nullptr ? nullptr : own->devices.at(index).load();
}

}  // namespace lockstep::runtime
