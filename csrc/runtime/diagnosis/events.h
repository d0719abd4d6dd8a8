// What the runtime does on the program's behalf, told on the thread that caused it.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>

namespace lockstep::runtime::events {

// The last two are told only of partitioned programs: that an op has been recorded, and that the
// partitioner has added a collective to the program just cut.
enum class Kind : uint8_t { kCut, kFallback, kUpload, kDownload, kOp, kCollective };

struct Event {
  Kind kind;
  // The cause of a cut, the op that fell back, the shape that moved, or the collective's kind.
  std::string detail;

  // For a fallback that the user wants to hear of, what is lacking.
  std::string warning;
  // These describe a cut.
  int64_t program = 0;
  int64_t ops = 0;
  bool is_new = false;
  // How many steps the device had ended before.
  int64_t step = 0;
  // The birth of the first node after an op's, or of the node that a collective serves, or 0.
  uint64_t birth = 0;
  int64_t bytes = 0;
};

inline constexpr const char* kRead = "a read on the host";

// It is called with no lock held, and may throw. Set it once, before the runtime starts.
void set_listener(std::function<void(const Event&)> listener);

// Unless this is above 0, only what may deserve a warning is told: fallbacks, new programs, and
// a step's first cuts for a read.
extern std::atomic<int> explaining;

void tell(const Event& event);

// Names the cause of the reads that this thread makes within a scope.
class ReadingFor {
 public:
  explicit ReadingFor(const char* cause);
  ReadingFor(const ReadingFor&) = delete;
  ReadingFor& operator=(const ReadingFor&) = delete;
  ~ReadingFor();

  static const char* cause();

 private:
  const char* outer_;
};

}  // namespace lockstep::runtime::events
