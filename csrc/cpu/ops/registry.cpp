#include "cpu/ops/registry.h"

#include <ATen/Version.h>

#include "collectives/job.h"
#include "cpu/ops/aten_library.h"

namespace lockstep::cpu {

bool has_bfloat16_products() {
  static const bool has = kernels::has_bfloat16_products(at::get_cpu_capability());
  return has;
}

std::unique_ptr<runtime::Platform> make_platform(std::shared_ptr<const pjrt::Client> client,
                                                 const runtime::Settings& settings) {
  if (!settings.use_kernels) return std::make_unique<PlainPlatform>(std::move(client), settings);
  auto platform =
      std::make_unique<KernelPlatform>(std::move(client), settings, at::get_cpu_capability(),
                                       collectives::fail_job, make_aten_library());
  for (const auto specialise : {specialise_attention, specialise_convolution, specialise_optimizers,
                                specialise_products, specialise_rows, specialise_with_aten})
    specialise(*platform);
  // cpu/xla/splitting.cpp cannot split the calls of these.
  if (settings.partitions) return platform;
  for (const auto specialise :
       {specialise_channels, specialise_collectives, specialise_pooling, specialise_random,
        specialise_recurrence, specialise_resampling, specialise_sums})
    specialise(*platform);
  return platform;
}

}  // namespace lockstep::cpu
