// The CPU's own versions of ops. Each file of this folder fills the hooks of one family.
#pragma once

#include "cpu/kernels/vectorised.h"
#include "cpu/platform.h"
#include "ops/hooks.h"

namespace lockstep::cpu {

using namespace ops;

// A runtime::MakePlatform.
std::unique_ptr<runtime::Platform> make_platform(std::shared_ptr<const pjrt::Client> client,
                                                 const runtime::Settings& settings);

// Whether the vectorised kernels take `x`, once it is widened.
inline bool suits_kernels(const Value& x) {
  return math_type(x.dtype()) == DType::kF32 && x.size() > 0;
}

// See kernels::has_bfloat16_products.
bool has_bfloat16_products();
// Whether ATen's are several times as quick as those, by AMX.
inline bool has_matrix_unit() { return __builtin_cpu_supports("amx-bf16") != 0; }

void specialise_attention(KernelPlatform& platform);
void specialise_channels(KernelPlatform& platform);
void specialise_collectives(KernelPlatform& platform);
void specialise_convolution(KernelPlatform& platform);
void specialise_optimizers(KernelPlatform& platform);
void specialise_pooling(KernelPlatform& platform);
void specialise_products(KernelPlatform& platform);
void specialise_random(KernelPlatform& platform);
void specialise_recurrence(KernelPlatform& platform);
void specialise_resampling(KernelPlatform& platform);
void specialise_rows(KernelPlatform& platform);
void specialise_sums(KernelPlatform& platform);
void specialise_with_aten(KernelPlatform& platform);

}  // namespace lockstep::cpu
