// This process's runtime: started on first use, and unusable in a child forked after that.
#pragma once

#include <string>

#include "runtime/device.h"

namespace lockstep::runtime {

struct Settings {
  std::string plugin_path;
  pjrt::Options client_options;
  // The size of XLA's thread pools, if the device is the host.
  int threads = 1;
  bool keep_freed_memory = false;
  DiskCache disk_cache;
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

// A process drives one device. The first call starts the runtime.
Device& device();

// Whether this process, or a parent that it was forked from, has started the runtime.
bool is_started();

// The device, or null if it has not started or belongs to a parent process.
Device* running_device();

// Loads the plugin and creates its client, with our own host kernels registered.
Target open_target(const Settings& settings);

}  // namespace lockstep::runtime
