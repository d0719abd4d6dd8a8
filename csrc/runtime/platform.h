// What a kind of device does in its own way. This class is what any plugin gets; a platform that
// can do better derives from it. Portable code asks it for behaviour, never for its name.
#pragma once

#include "graph/trace.h"
#include "runtime/executable.h"
#include "runtime/settings.h"

namespace lockstep::runtime {

// A place where portable code lets the platform record something in its stead; see hook.h.
template <class Signature>
class Hook;

// The devices of a process share one. It is thread-safe once it has been specialised.
class Platform {
 public:
  Platform(std::shared_ptr<const pjrt::Client> client, const Settings& settings);
  Platform(const Platform&) = delete;
  Platform& operator=(const Platform&) = delete;
  virtual ~Platform() = default;

  // Whether it has a first tier, which runs a graph without a compile and on the host's memory.
  virtual bool evaluates() const { return false; }
  // Null if the graph needs the compiler. The key must outlive the result. For `births`, see
  // graph::Trace.
  virtual std::unique_ptr<Evaluator> evaluator(const graph::Key& /*key*/,
                                               std::span<const uint64_t> /*births*/) const {
    return nullptr;
  }

  // Makes a function runnable, by default with the plugin's compiler. That uses the next four.
  virtual std::unique_ptr<Executable> prepare(graph::Function function, const char* metric) const;
  // The passes, after which StableHLO has every node.
  virtual graph::Function lower(const graph::Function& function) const;
  virtual pjrt::Options compiler_options() const { return settings_.compiler_options; }
  virtual bool tuples_arguments(size_t /*count*/) const { return false; }
  virtual pjrt::Executable compile(const std::string& stablehlo,
                                   const pjrt::Launching& launching) const;

  // Whether a program is launched while earlier ones run, so that the device need not wait for the
  // host between them.
  virtual bool queues_launches() const { return true; }
  // Whether pending work must be cut for a storage's memory to come back. A compiler that plans the
  // memory of a whole step needs no such help.
  virtual bool cuts_to_free_memory() const { return false; }
  virtual bool suits_loops() const { return true; }

  // The size of an array beyond which it could never be had.
  virtual uint64_t most_bytes() const { return UINT64_MAX; }
  // Whether that much could be had now.
  virtual bool has_room(PJRT_Device* device, int64_t bytes) const;
  // Whether compiled programs hold so much of something scarce that some must go.
  virtual bool is_crowded() const { return false; }
  // Called before every upload and every run.
  virtual void before_allocating() const {}
  // Called before the first compiled run of a program that has been evaluated.
  virtual void before_changing_tier() const {}
  // Whether the host reads a buffer where it lies, so that its size costs nothing.
  virtual bool reads_in_place() const { return false; }

  template <class Signature>
  void specialise(const Hook<Signature>& hook, std::type_identity_t<Signature>* function) {
    specialised_.emplace_back(&hook, reinterpret_cast<AnyFunction*>(function));
  }
  // Null if the platform has left the hook alone.
  template <class Signature>
  Signature* find(const Hook<Signature>& hook) const {
    for (const auto& [address, function] : specialised_) {
      if (address == &hook) return reinterpret_cast<Signature*>(function);
    }
    return nullptr;
  }

  const pjrt::Client& client() const { return *client_; }
  // Those of the whole job, in ascending order. A device's place here is its rank.
  const std::vector<int>& device_ids() const { return device_ids_; }
  // The number of devices among which programs are partitioned, or 0 if they are not.
  int64_t partition_count() const { return settings_.partitions ? std::ssize(device_ids_) : 0; }
  // See pjrt::Client::attribute_of.
  std::string device_attribute(const std::string& name) const;
  const DiskCache& disk_cache() const { return settings_.disk_cache; }
  const Settings& settings() const { return settings_; }

 private:
  using AnyFunction = void();

  std::shared_ptr<const pjrt::Client> client_;
  std::vector<int> device_ids_;
  Settings settings_;
  std::vector<std::pair<const void*, AnyFunction*>> specialised_;
};

// Loads the plugin and creates its client.
std::shared_ptr<const pjrt::Client> open_client(const Settings& settings);

}  // namespace lockstep::runtime
