// Counters and timings, as `torch_xla.debug.metrics` shows them. Thread-safe.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::runtime::metrics {

struct Metric {
  int64_t count = 0;
  double total = 0;
  // The most recent ones, as (seconds since the epoch, value).
  std::deque<std::pair<double, double>> samples;
};

void count(std::string_view counter);
void sample(std::string_view metric, double value);

std::map<std::string, int64_t, std::less<>> counters();
std::vector<std::string> metric_names();
std::optional<Metric> metric(std::string_view name);
void clear_counters();
void clear_metrics();

// Samples its own lifetime, in nanoseconds.
class Timer {
 public:
  explicit Timer(const char* metric) : metric_(metric) {}
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer();

 private:
  const char* metric_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace lockstep::runtime::metrics
