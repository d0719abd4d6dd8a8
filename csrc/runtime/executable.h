// A function in a form that runs. Program keeps what is the same for every such form: the key, the
// failures and the meetings of replicas.
#pragma once

#include <exception>

#include "graph/operations.h"
#include "pjrt/client.h"

namespace lockstep::runtime {

struct Target;

// Null if the extremes pass the check. A bad index gives a std::out_of_range.
std::exception_ptr verdict_of(const graph::op::Check& check, int64_t least, int64_t greatest);

// Ends a run in which a check that failed has kept an effect from happening.
struct StoppedByCheck : std::exception {
  explicit StoppedByCheck(std::exception_ptr verdict) : verdict(std::move(verdict)) {}
  std::exception_ptr verdict;
};

class Executable {
 public:
  struct Results {
    std::vector<pjrt::Buffer> outputs;
    // The least and the greatest value of each check, in the order of graph::find_checks.
    graph::Ints extremes;
  };

  Executable() = default;
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  virtual ~Executable() = default;

  // Returns when the run has finished. Donated arguments are unusable afterwards. Thread-safe.
  virtual Results run(const Target& target, std::span<const pjrt::Buffer* const> arguments,
                      std::span<const uint64_t> scalars) const = 0;
  // What a run allocates, or 0 if that is not known.
  virtual int64_t needed_bytes() const = 0;
  // Equal between processes whose executables may run native collectives together.
  virtual uint64_t fingerprint() const = 0;
};

}  // namespace lockstep::runtime
