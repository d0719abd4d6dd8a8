#include "kernels/vectorised.h"

#include "pjrt/ffi.h"

namespace lockstep::kernels {

namespace {

void identity(const pjrt::HostCall& /*call*/) {}

}  // namespace

void register_vectorised_kernels(const pjrt::Plugin& plugin, std::string_view capability) {
  pjrt::register_kernel<identity>(plugin, kIdentity);
  if (capability == "AVX512") {
    avx512::register_kernels(plugin);
  } else if (capability == "AVX2") {
    avx2::register_kernels(plugin);
  } else {
    baseline::register_kernels(plugin);
  }
}

}  // namespace lockstep::kernels
