#include "runtime/diagnosis/spans.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

namespace lockstep::runtime::spans {
namespace {

std::atomic<bool> keeping{false};

struct Kept {
  std::mutex mutex;
  Clock::time_point since;
  std::vector<Span> spans;
};

// Never freed: the launch thread may add one while static objects are destroyed.
Kept& kept() {
  static Kept& instance = *new Kept;
  return instance;
}

}  // namespace

void start() {
  const std::scoped_lock lock(kept().mutex);
  kept().spans.clear();
  kept().since = Clock::now();
  keeping = true;
}

std::vector<Span> stop() {
  const std::scoped_lock lock(kept().mutex);
  keeping = false;
  return std::exchange(kept().spans, {});
}

bool are_kept() { return keeping.load(std::memory_order_relaxed); }

void add(Span span) {
  const std::scoped_lock lock(kept().mutex);
  span.start = std::max(span.start, kept().since);
  if (keeping && span.start <= span.end) kept().spans.push_back(std::move(span));
}

Scope::Scope(Track track, int device, const char* label, std::string_view subject)
    : span_{track, device} {
  if (!are_kept()) return;
  span_.name = label;
  if (!subject.empty()) span_.name.append(" ").append(subject);
  span_.start = Clock::now();
}

Scope::~Scope() {
  if (span_.name.empty()) return;
  span_.end = Clock::now();
  add(std::move(span_));
}

}  // namespace lockstep::runtime::spans
