#include "tpu/platform.h"

#include "graph/passes/groups.h"

namespace lockstep::tpu {
namespace {

class TpuPlatform final : public runtime::Platform {
 public:
  using Platform::Platform;

  // No other client compiles for a part of the slice, so libtpu may not route such a program.
  graph::Function lower(const graph::Function& function) const override {
    return list_all_groups(Platform::lower(function), std::ssize(device_ids()));
  }

  // A TPU keeps the arguments' addresses in a small memory of its own. The number is JAX's.
  bool tuples_arguments(size_t count) const override { return count > 2000; }
};

}  // namespace

std::unique_ptr<runtime::Platform> make_platform(std::shared_ptr<const pjrt::Client> client,
                                                 const runtime::Settings& settings) {
  return std::make_unique<TpuPlatform>(std::move(client), settings);
}

}  // namespace lockstep::tpu
