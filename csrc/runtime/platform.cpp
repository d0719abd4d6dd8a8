#include "runtime/platform.h"

#include <algorithm>

#include "graph/passes/index_checks.h"
#include "graph/passes/layout.h"
#include "graph/passes/ordering.h"
#include "graph/passes/pacing.h"
#include "graph/passes/partitioning.h"
#include "graph/passes/precision.h"
#include "graph/passes/rounding.h"
#include "graph/passes/scalars.h"
#include "runtime/compiled.h"
#include "runtime/pretence.h"

namespace lockstep::runtime {

Platform::Platform(std::shared_ptr<const pjrt::Client> client, const Settings& settings)
    : client_(std::move(client)), settings_(settings) {
  for (PJRT_Device* each : client_->devices()) device_ids_.push_back(client_->id_of(each));
  std::ranges::sort(device_ids_);
  while (settings.pretence && std::ssize(device_ids_) < settings.pretence->device_count)
    device_ids_.push_back(device_ids_.back() + 1);
  // Excess precision would make bf16 results depend on what XLA fuses.
  settings_.compiler_options.emplace("xla_allow_excess_precision", false);
  if (!settings_.disk_cache.folder.empty())
    settings_.disk_cache.folder += " " + client_->kind_of(client_->addressable_devices().front());
}

std::unique_ptr<Executable> Platform::prepare(graph::Function function, const char* metric) const {
  if (settings_.pretence) return pretence::make_executable(*this, function, metric);
  return make_compiled(*this, std::move(function), metric);
}

graph::Function Platform::lower(const graph::Function& function) const {
  const graph::Function exact = keep_roundings(order_by_data(lower_checks(pace_gathers(function))));
  const graph::Function lowered = narrow_products(sink_transposes(bind_scalars(exact)));
  return settings_.partitions ? regather_weights(lowered) : lowered;
}

pjrt::Executable Platform::compile(const std::string& stablehlo,
                                   const pjrt::Launching& launching) const {
  return client_->compile(stablehlo, launching, compiler_options());
}

std::string Platform::device_attribute(const std::string& name) const {
  if (settings_.pretence) return settings_.pretence->device_attributes.at(name);
  return client_->attribute_of(client_->addressable_devices().front(), name);
}

bool Platform::has_room(PJRT_Device* device, int64_t bytes) const {
  const std::optional<pjrt::MemoryStats> stats = client_->memory_stats(device);
  return !stats || stats->limit == 0 || bytes <= stats->limit - stats->in_use;
}

std::shared_ptr<const pjrt::Client> open_client(const Settings& settings) {
  auto client = pjrt::Client::create(pjrt::Plugin::load(settings.plugin_path),
                                     settings.client_options, settings.store);
  if (client->addressable_devices().empty())
    throw std::runtime_error("the PJRT plugin " + settings.plugin_path + " found no device");
  return client;
}

}  // namespace lockstep::runtime
