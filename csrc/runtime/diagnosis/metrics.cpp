#include "runtime/diagnosis/metrics.h"

#include <mutex>
#include <ranges>

namespace lockstep::runtime::metrics {
namespace {

constexpr size_t kKeptSamples = 1024;

struct Registry {
  std::mutex mutex;
  std::map<std::string, int64_t, std::less<>> counters;
  std::map<std::string, Metric, std::less<>> metrics;
};

// Never freed: the launch thread may sample while static objects are destroyed.
Registry& registry() {
  static Registry& instance = *new Registry;
  return instance;
}

template <class Map>
auto& entry(Map& map, std::string_view name) {
  const auto found = map.find(name);
  return found != map.end() ? found->second : map[std::string(name)];
}

}  // namespace

void count(std::string_view counter) {
  const std::scoped_lock lock(registry().mutex);
  ++entry(registry().counters, counter);
}

void sample(std::string_view metric, double value) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const std::scoped_lock lock(registry().mutex);
  Metric& found = entry(registry().metrics, metric);
  ++found.count;
  found.total += value;
  found.samples.emplace_back(now.count(), value);
  if (found.samples.size() > kKeptSamples) found.samples.pop_front();
}

std::map<std::string, int64_t, std::less<>> counters() {
  const std::scoped_lock lock(registry().mutex);
  return registry().counters;
}

std::vector<std::string> metric_names() {
  const std::scoped_lock lock(registry().mutex);
  const auto names = std::views::keys(registry().metrics);
  return {names.begin(), names.end()};
}

std::optional<Metric> metric(std::string_view name) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().metrics.find(name);
  if (found == registry().metrics.end()) return std::nullopt;
  return found->second;
}

void clear_counters() {
  const std::scoped_lock lock(registry().mutex);
  registry().counters.clear();
}

void clear_metrics() {
  const std::scoped_lock lock(registry().mutex);
  registry().metrics.clear();
}

Timer::~Timer() {
  const std::chrono::duration<double, std::nano> elapsed =
      std::chrono::steady_clock::now() - start_;
  sample(metric_, elapsed.count());
}

}  // namespace lockstep::runtime::metrics
