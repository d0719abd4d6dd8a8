// A function in a form that runs. Program keeps what is the same for every such form: the key, the
// failures and the meetings of replicas.
#pragma once

#include <exception>
#include <functional>
#include <stop_token>
#include <utility>

#include "graph/operations.h"
#include "runtime/memory.h"
#include "runtime/partitioning.h"

namespace lockstep::runtime {

// Null if the extremes pass the check. A bad index gives a std::out_of_range.
std::exception_ptr verdict_of(const graph::op::Check& check, int64_t least, int64_t greatest);

// Ends a run in which a check that failed has kept an effect from happening.
struct StoppedByCheck : std::exception {
  explicit StoppedByCheck(std::exception_ptr verdict) : verdict(std::move(verdict)) {}
  std::exception_ptr verdict;
};

class Executable {
 public:
  struct BrokenCheck {
    // The number of the check's result in the key.
    int32_t id;
    std::exception_ptr verdict;
  };
  struct Results {
    // Returns when the run has ended, and throws if it has failed.
    void wait() {
      if (finish) broken_checks = std::exchange(finish, nullptr)();
    }

    // Later runs may take them at once.
    std::vector<Memory> outputs;
    // Known after `wait`.
    std::vector<BrokenCheck> broken_checks;
    // Empty if the run has ended.
    std::function<std::vector<BrokenCheck>()> finish;
  };

  Executable() = default;
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  virtual ~Executable() = default;

  // It may return before the run has ended. Donated arguments are unusable afterwards. For
  // `launch_id`, see pjrt::Executable::start. Thread-safe.
  virtual Results start(const Target& target, std::span<Memory* const> arguments,
                        std::span<const uint64_t> scalars, int launch_id) const = 0;
  // What a run allocates, or 0 if that is not known.
  virtual int64_t needed_bytes() const = 0;
  // Equal between processes whose executables may run native collectives together.
  virtual uint64_t fingerprint() const { return 0; }
  // Null unless it is partitioned.
  virtual const Partitioning* partitioning() const { return nullptr; }
};

// A run of an evaluator that begins before it is known to be wanted.
class EarlyRun {
 public:
  // Where each lies in the host's memory, or null if it cannot be had now. It stays there.
  struct Inputs {
    virtual ~Inputs() = default;
    virtual const void* argument(size_t index) = 0;
    virtual const void* scalar(size_t index) = 0;
  };

  virtual ~EarlyRun() = default;

  // Goes on until it is halted, lacks an input or comes to an effect. It overwrites no argument,
  // and leaves one thread idle until the halt. If it throws, the run is of no more use.
  virtual void advance(Inputs& inputs, const std::stop_token& halt) = 0;
  // Whether all that it has had from its inputs is just these.
  virtual bool fits(std::span<Memory* const> arguments,
                    std::span<const uint64_t> scalars) const = 0;
  // As Executable::start, for those that it fits.
  virtual Executable::Results finish(std::span<Memory* const> arguments,
                                     std::span<const uint64_t> scalars) = 0;
};

// One that needed no compile. Its bits do not depend on where the graph was cut.
class Evaluator : public Executable {
 public:
  // Reckoned from the graph alone, so that nothing that depends on it depends on the clock.
  struct Estimate {
    double run_seconds;
    // Infinite if the compiled program would be no faster.
    double compile_seconds;
    // Whether it runs on one thread, and in less time than another takes to wake, with no
    // more than one collective.
    bool is_brief;
    int64_t held_bytes;
  };
  virtual Estimate estimate() const = 0;
  virtual std::unique_ptr<EarlyRun> start_early(const Target& target) const = 0;
  // For a brief one, whether the other members of its collective are there, if it has one. They may
  // learn that this rank is, so a run must follow at once whatever the answer.
  virtual bool waits_for_nobody() const noexcept = 0;
};

}  // namespace lockstep::runtime
