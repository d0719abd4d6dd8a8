// Where the time goes, kept while a profiler runs. Thread-safe.
#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace lockstep::runtime::spans {

using Clock = std::chrono::steady_clock;

// The spans of one track and device do not overlap, unless one lies within the other.
enum class Track : uint8_t { kRecording, kCompiler, kDevice, kTransfers, kCollectives };

struct Span {
  Track track;
  int device;
  std::string name;
  Clock::time_point start;
  Clock::time_point end;
};

void start();
std::vector<Span> stop();
bool are_kept();

void add(Span span);

// Adds its own lifetime. Its name is `label`, and then `subject` if there is one.
class Scope {
 public:
  Scope(Track track, int device, const char* label, std::string_view subject = {});
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope();

 private:
  Span span_;
};

}  // namespace lockstep::runtime::spans
