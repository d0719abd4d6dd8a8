// This process's runtime: started on first use, and unusable in a child forked after that.
#pragma once

#include <string>

#include "runtime/device.h"

namespace lockstep::runtime {

// What the layers above supply. Set once, before any other call.
struct Wiring {
  // Calls `start` with the user's settings. If it throws, the next use of the device tries again.
  std::function<void()> start_as_configured;
  InterruptCheck check_interrupt;
  Device::FailureHandler on_effects_failure;
};

void set_wiring(Wiring wiring);
const InterruptCheck& interrupt_check();

// For the plugins whose platform has that name. Any other gets the base class.
using MakePlatform = std::unique_ptr<Platform> (*)(std::shared_ptr<const pjrt::Client>,
                                                   const Settings&);
void register_platform(const std::string& name, MakePlatform make);

// Does nothing if another thread has been quicker.
void start(const Settings& settings);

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

// These three start the runtime.
const Platform& platform();
Device& device(int index = current_index());
int device_count();

// Whether this process, or a parent that it was forked from, has started the runtime.
bool is_started();

// The device, or null if it has not been used or belongs to a parent process.
Device* running_device(int index = current_index());

}  // namespace lockstep::runtime
