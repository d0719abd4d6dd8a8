// The CPU as a device. Nothing outside this folder knows of it but python/module.cpp.
#pragma once

#include "cpu/evaluator/processor.h"
#include "cpu/xla/effects.h"
#include "runtime/platform.h"

namespace lockstep::cpu {

// Its programs are the very ones that any plugin gets, and are launched in the same way.
class PlainPlatform : public runtime::Platform {
 public:
  using Platform::Platform;

  pjrt::Options compiler_options() const override;
  pjrt::Executable compile(const std::string& stablehlo,
                           const pjrt::Launching& launching) const override;

  uint64_t most_bytes() const override;
  bool has_room(PJRT_Device* device, int64_t bytes) const override;
  bool is_crowded() const override;
  void before_allocating() const override;
  bool reads_in_place() const override { return true; }
};

// Its programs call kernels where XLA's own code is slow to run or to compile, and need no compile
// at all. The plugin keeps the kernels for good, so a process can have only one, and must never
// free it.
class KernelPlatform final : public PlainPlatform {
 public:
  // For `capability`, see kernels::vectorised_kernels.
  KernelPlatform(std::shared_ptr<const pjrt::Client> client, const runtime::Settings& settings,
                 std::string_view capability, Guards::StopEffects stop_effects,
                 std::unique_ptr<const evaluator::Library> library);

  // Lets programs call `kernel` as `target`.
  void add_kernel(const std::string& target, kernels::Kernel kernel);
  // The same for one that calls the library, and so needs its threads.
  void add_library_kernel(const std::string& target, kernels::Kernel kernel) {
    add_kernel(target, std::move(kernel));
    processor_.library_kernels.insert(target);
  }
  // The same for the one that has an effect. See evaluator::Processor.
  void add_collective(const std::string& target, kernels::Kernel kernel,
                      bool (*waits_for_nobody)(graph::IntSpan) noexcept) {
    add_kernel(target, std::move(kernel));
    processor_.waits_for_nobody = waits_for_nobody;
  }

  bool evaluates() const override {
    return settings().compiling != runtime::Compiling::kAlways && !settings().partitions;
  }
  std::unique_ptr<runtime::Evaluator> evaluator(const graph::Key& key,
                                                std::span<const uint64_t> births) const override;
  std::unique_ptr<runtime::Executable> prepare(graph::Function function,
                                               const char* metric) const override;
  graph::Function lower(const graph::Function& function) const override;
  void before_changing_tier() const override;
  bool queues_launches() const override { return false; }
  bool cuts_to_free_memory() const override { return true; }
  bool suits_loops() const override { return settings().partitions; }

 private:
  mutable Guards guards_;
  evaluator::Processor processor_;
};

}  // namespace lockstep::cpu
