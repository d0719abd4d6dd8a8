// Owning handles for a plugin's client, buffers and executables. All are thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "pjrt/key_value.h"
#include "pjrt/plugin.h"

namespace lockstep::pjrt {

using Options =
    std::map<std::string, std::variant<bool, int64_t, double, std::string, std::vector<int64_t>>>;

// In bytes. What the plugin does not know is 0.
struct MemoryStats {
  int64_t in_use;
  int64_t peak;
  int64_t limit;
};

// How an executable is to be launched.
struct Launching {
  // The ids of its replicas, or of its partitions. With none, it runs on any one device.
  std::vector<int> devices;
  // Whether the device gets all arguments as one. Callers pass them as ever.
  bool tuples_arguments = false;
  bool is_partitioned = false;
  bool has_loop = false;
  // For each output, 1 if the partitioner chooses its tiling.
  std::vector<int> free_outputs;
};

// The results of these two point into their arguments.
std::vector<PJRT_NamedValue> named_values(const Options& options);
PJRT_Program program_of(std::string& stablehlo);

class Buffer;
class Executable;

class Client : public std::enable_shared_from_this<Client> {
 public:
  // With a store, this may wait for the job's other processes.
  static std::shared_ptr<const Client> create(Plugin plugin, const Options& options,
                                              KeyValueStore store = {});

  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client();

  const Plugin& plugin() const { return plugin_; }
  std::string platform() const;
  // Those of the whole job, and those of this process.
  std::span<PJRT_Device* const> devices() const;
  std::span<PJRT_Device* const> addressable_devices() const;
  int id_of(PJRT_Device* device) const;
  // The model, such as "NVIDIA H100".
  std::string kind_of(PJRT_Device* device) const;
  // Empty unless the device has a text of that name.
  std::string attribute_of(PJRT_Device* device, std::string_view name) const;
  std::optional<MemoryStats> memory_stats(PJRT_Device* device) const;

  // Copies row-major `data`, which the caller may reuse as soon as this returns.
  Buffer upload(PJRT_Device* device, const void* data, PJRT_Buffer_Type type,
                std::span<const int64_t> dims) const;
  // For a device that is the host: makes `data`, which is aligned to 64 bytes, the buffer's own
  // memory. The plugin passes it to `free_data` once neither the buffer nor an output that it was
  // donated to needs it.
  Buffer adopt(PJRT_Device* device, void* data, PJRT_Buffer_Type type,
               std::span<const int64_t> dims, PJRT_Event_OnReadyCallback free_data) const;

  // `overrides` are fields of XLA's DebugOptions.
  Executable compile(std::string stablehlo, const Launching& launching,
                     const Options& overrides) const;

  // Takes what Executable::serialize returned, with this plugin on this kind of machine.
  Executable load(std::string_view serialized) const;

 private:
  Client(Plugin plugin, const Options& options, KeyValueStore store);

  Plugin plugin_;
  KeyValueStore store_;
  PJRT_Client* client_;
};

// Frees a handle, and keeps its client alive until then.
struct Release {
  std::shared_ptr<const Client> client;

  void operator()(PJRT_Buffer* buffer) const noexcept;
  void operator()(PJRT_LoadedExecutable* executable) const noexcept;
  void operator()(PJRT_Executable* executable) const noexcept;
  void operator()(PJRT_Event* event) const noexcept;
};

template <class Handle>
using Owned = std::unique_ptr<Handle, Release>;

class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(Owned<PJRT_Buffer> handle) : handle_(std::move(handle)) {}

  explicit operator bool() const { return handle_ != nullptr; }
  PJRT_Buffer* get() const { return handle_.get(); }

  // The row-major contents where they lie, or null unless that is host memory. Unlike
  // `download`, this does not wait for unrelated programs.
  const void* host_view() const;
  void download(std::span<std::byte> row_major) const;
  // To another device of the same client. It returns once the copy is queued.
  Buffer copy_to(PJRT_Device* device) const;

  // Drops the handle without calling the plugin, whose threads a forked child lacks.
  void abandon() { [[maybe_unused]] const PJRT_Buffer* leaked = handle_.release(); }

 private:
  Owned<PJRT_Buffer> handle_;
};

class Executable {
 public:
  explicit Executable(Owned<PJRT_LoadedExecutable> handle);

  struct Run {
    // Throws if the program has failed.
    void wait() const;

    // Later programs may take them at once.
    std::vector<Buffer> outputs;
    Owned<PJRT_Event> end;
  };
  // Queues the program. Donated arguments are unusable afterwards. The replicas of one run pass the
  // same `launch_id`, which is not 0.
  Run start(PJRT_Device* device, std::span<PJRT_Buffer* const> arguments, int launch_id = 0) const;
  // Queues a partitioned one, with a list for each of this process's devices, in the order of their
  // ids. A buffer of the wrong size hangs the next launch.
  std::vector<Run> start_on_all(std::span<const std::vector<PJRT_Buffer*>> arguments) const;

  // XLA's HloModuleProtoWithConfig, as it runs.
  std::string optimised_module() const;

  // What a run allocates, or 0 if the plugin does not say.
  int64_t needed_bytes() const;

  std::string serialize() const;

 private:
  Owned<PJRT_Executable> unloaded() const;
  std::vector<Run> execute(PJRT_Device* only, std::span<PJRT_Buffer* const* const> lists,
                           size_t argument_count, int launch_id) const;

  Owned<PJRT_LoadedExecutable> handle_;
  size_t output_count_;
};

}  // namespace lockstep::pjrt
