#include "cpu/platform.h"

#include "cpu/evaluator/evaluator.h"
#include "cpu/kernels/vectorised.h"
#include "cpu/memory.h"
#include "cpu/xla/ffi.h"
#include "cpu/xla/splitting.h"
#include "cpu/xla/tuning.h"
#include "graph/passes/index_checks.h"
#include "graph/passes/layout.h"
#include "graph/passes/ordering.h"
#include "graph/passes/rounding.h"
#include "graph/passes/scalars.h"

namespace lockstep::cpu {

pjrt::Options PlainPlatform::compiler_options() const {
  pjrt::Options options = Platform::compiler_options();
  // With fast min/max, a max-reduce drops NaN.
  options.emplace("xla_cpu_enable_fast_min_max", false);
  return options;
}

// XLA's usual order of work overlaps collectives with computing, but runs independent passes of a
// loop side by side, and holds the values of all. So a program that needs much memory is compiled a
// second time, in case ordering it for memory halves that. A partitioned one would gather all its
// weights at once, and one with a loop on the device has little to overlap, so those always are.
pjrt::Executable PlainPlatform::compile(const std::string& stablehlo,
                                        const pjrt::Launching& launching) const {
  constexpr int64_t kMuch = int64_t{256} << 20;
  const auto compile_lean = [&] {
    pjrt::Options options = compiler_options();
    options.emplace("xla_cpu_enable_concurrency_optimized_scheduler", false);
    return client().compile(stablehlo, launching, options);
  };
  if (launching.is_partitioned || launching.has_loop) return compile_lean();
  pjrt::Executable usual = Platform::compile(stablehlo, launching);
  if (usual.needed_bytes() < kMuch) return usual;
  pjrt::Executable lean = compile_lean();
  return std::move(2 * lean.needed_bytes() < usual.needed_bytes() ? lean : usual);
}

uint64_t PlainPlatform::most_bytes() const { return host_memory_bytes(); }

bool PlainPlatform::has_room(PJRT_Device* /*device*/, int64_t bytes) const {
  return can_allocate(bytes);
}

// Each piece of compiled code takes memory mappings, and the compiler aborts when there are none.
bool PlainPlatform::is_crowded() const { return share_of_mappings_used() > 0.5; }

void PlainPlatform::before_allocating() const { follow_heap(); }

KernelPlatform::KernelPlatform(std::shared_ptr<const pjrt::Client> client,
                               const runtime::Settings& settings, std::string_view capability,
                               Guards::StopEffects stop_effects,
                               std::unique_ptr<const evaluator::Library> library)
    : PlainPlatform(std::move(client), settings),
      guards_(this->client().plugin(), stop_effects),
      processor_{kernels::vectorised_loops(capability), std::move(library),
                 std::move(stop_effects)} {
  register_tuning_kernels(this->client().plugin());
  for (const auto& [name, kernel] : kernels::vectorised_kernels(capability))
    add_kernel(name, kernel);
}

void KernelPlatform::add_kernel(const std::string& target, kernels::Kernel kernel) {
  processor_.kernels.emplace(target, kernel);
  register_kernel(client().plugin(), target, std::move(kernel));
}

std::unique_ptr<runtime::Evaluator> KernelPlatform::evaluator(
    const graph::Key& key, std::span<const uint64_t> births) const {
  return evaluates() ? evaluator::make_evaluator(processor_, key, births) : nullptr;
}

// A compiled program's temporaries are one block, which fits none of the holes that the evaluator
// and the compiler have left.
void KernelPlatform::before_changing_tier() const { release_freed_memory(); }

std::unique_ptr<runtime::Executable> KernelPlatform::prepare(graph::Function function,
                                                             const char* metric) const {
  const bool has_effects = !function.effects.empty();
  auto compiled = Platform::prepare(std::move(function), metric);
  return has_effects ? guards_.watch(std::move(compiled)) : std::move(compiled);
}

graph::Function KernelPlatform::lower(const graph::Function& function) const {
  graph::Function lowered = order_by_data(lower_checks(mark_overlaps(function), Guards::record));
  // What goes to a kernel is rounded already, and guarding it would cost a copy.
  lowered = sink_transposes(lowered);
  lowered =
      keep_roundings(settings().partitions ? call_kernels_per_device(lowered, partition_count())
                                           : call_kernels(lowered));
  return reduce_in_lanes(bind_scalars(lowered, unpack_by_kernel), partition_count());
}

}  // namespace lockstep::cpu
