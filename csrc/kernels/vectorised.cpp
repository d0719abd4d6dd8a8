#include "kernels/vectorised.h"

namespace lockstep::kernels {

void register_vectorised_kernels(const pjrt::Plugin& plugin, std::string_view capability) {
  if (capability == "AVX512") {
    avx512::register_kernels(plugin);
  } else if (capability == "AVX2") {
    avx2::register_kernels(plugin);
  } else {
    baseline::register_kernels(plugin);
  }
}

}  // namespace lockstep::kernels
