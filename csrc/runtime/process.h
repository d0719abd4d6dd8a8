// This process's runtime: started on first use, and unusable in a child forked after that.
#pragma once

#include <string>

#include "runtime/device.h"

namespace lockstep::runtime {

struct Settings {
  std::string plugin_path;
  pjrt::Options client_options;
  pjrt::Options compiler_options;
  // For a client that spans processes.
  pjrt::KeyValueStore store;
  DiskCache disk_cache;

  // These apply if the device is the host.
  int threads = 1;
  bool keep_freed_memory = false;
  bool use_kernels = true;
  // See register_vectorised_kernels.
  std::string cpu_capability;
};

// What the layers above supply. Set once, before any other call.
struct Hooks {
  // May throw, in which case the next use of the device tries again.
  std::function<Settings()> choose_settings;
  std::function<void(const pjrt::Plugin&)> register_host_kernels;
  InterruptCheck check_interrupt;
  Device::FailureHandler on_effects_failure;
};

void set_hooks(Hooks hooks);

// Each thread has a current device, at first 0. Naming one does not start the runtime.
int& current_index();

// Makes a device current until the end of a scope. A negative index changes nothing.
class DeviceScope {
 public:
  explicit DeviceScope(int index) : outer_(current_index()) {
    if (index >= 0) current_index() = index;
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() { current_index() = outer_; }

 private:
  int outer_;
};

// These two start the runtime.
Device& device(int index = current_index());
int device_count();

// Whether this process, or a parent that it was forked from, has started the runtime.
bool is_started();

// The device, or null if it has not been used or belongs to a parent process.
Device* running_device(int index = current_index());

// Loads the plugin and creates its client, with the runtime's own host kernels registered.
Platform open_platform(const Settings& settings);

}  // namespace lockstep::runtime
