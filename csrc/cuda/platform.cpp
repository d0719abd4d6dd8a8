#include "cuda/platform.h"

#include "cuda/attention.h"
#include "cuda/cudnn_calls.h"
#include "graph/passes/precision.h"
#include "graph/passes/sorting.h"

namespace lockstep::cuda {
namespace {

class CudaPlatform final : public runtime::Platform {
 public:
  using Platform::Platform;

  graph::Function lower(const graph::Function& function) const override {
    graph::Function lowered = sort_by_integers(function);
    if (settings().partitions) lowered = call_cudnn_per_device(lowered, partition_count());
    lowered = widen_roots(Platform::lower(lowered));
    // The devices that share a product would add up their parts in 16 bits.
    if (!settings().partitions) lowered = narrow_results(lowered);
    // XLA's own products use TensorFloat-32 only when asked for the fastest.
    return ask_for_fastest_products(lowered);
  }

  pjrt::Options compiler_options() const override {
    pjrt::Options options = Platform::compiler_options();
    if (settings().is_deterministic()) options.emplace("xla_gpu_deterministic_ops", true);
    return options;
  }

  // The tuner times Triton's kernels for reductions against XLA's own. Their quotients are
  // approximate, and ranks that chose differently would round a sum of equal gradients differently.
  pjrt::Executable compile(const std::string& stablehlo,
                           const pjrt::Launching& launching) const override {
    const std::string tuner = "xla_gpu_experimental_enable_fusion_autotuner";
    pjrt::Options options = compiler_options();
    options.emplace(tuner, false);
    try {
      return client().compile(stablehlo, launching, options);
    } catch (const pjrt::Error& error) {
      // Such options come and go, and a plugin refuses one that it does not have.
      if (std::string_view(error.what()).find(tuner) == std::string_view::npos) throw;
    }
    return Platform::compile(stablehlo, launching);
  }
};

}  // namespace

std::unique_ptr<runtime::Platform> make_platform(std::shared_ptr<const pjrt::Client> client,
                                                 const runtime::Settings& settings) {
  auto platform = std::make_unique<CudaPlatform>(std::move(client), settings);
  if (settings.use_kernels) specialise_attention(*platform);
  return platform;
}

}  // namespace lockstep::cuda
