// What the user has chosen. This is the only file of the core that reads the environment.
#pragma once

#include <filesystem>
#include <functional>

#include "pjrt/client.h"
#include "runtime/disk_cache.h"

namespace lockstep::runtime {

// Which programs are compiled, on a platform that can also evaluate them.
enum class Compiling : uint8_t { kAlways, kWhenEarned, kNever };

// Has programs recorded for devices that are not there; see pretence.h.
struct Pretence {
  // As their plugin would answer.
  std::string platform;
  std::map<std::string, std::string> device_attributes;
  // In the whole job, of which this process has the first.
  int device_count;
};

// torch_xla/_device/start.py reads these once, when the runtime starts.
struct Settings {
  std::string plugin_path;
  pjrt::Options client_options;
  // Fields of XLA's DebugOptions.
  pjrt::Options compiler_options;
  // For a client that spans processes.
  pjrt::KeyValueStore store;
  DiskCache disk_cache;
  // Whether programs may call the platform's own kernels, or must be plain StableHLO.
  bool use_kernels = true;
  Compiling compiling = Compiling::kAlways;
  // Whether a step's bits must not depend on what the process has run before, as they would if it
  // changed tiers. It is called with locks held.
  std::function<bool()> needs_steady_bits = [] { return false; };
  // Whether the user has asked for deterministic algorithms. Any thread may call it.
  std::function<bool()> is_deterministic = [] { return false; };
  // Whether a program may compute on more threads than one. It is called with locks held.
  std::function<bool()> has_spare_thread = [] { return false; };
  std::optional<Pretence> pretence;
  // Whether all devices of the job are one, among which the plugin partitions each program.
  bool partitions = false;
};

// Programs set these three around a part of their work, so each is looked up where it applies. A
// value that makes no sense gives a std::invalid_argument.
namespace switches {

enum class Fallback : uint8_t { kWarn, kAllow, kError };
Fallback fallback();
bool sync_waits();
// Empty if programs are not to be dumped.
std::filesystem::path dump_folder();

}  // namespace switches
}  // namespace lockstep::runtime
