// One cut's structure, prepared once and run many times.
#pragma once

#include <optional>

#include "graph/collectives.h"
#include "graph/trace.h"
#include "runtime/array.h"
#include "runtime/target.h"

namespace lockstep::runtime {

enum class Tier : uint8_t { kEvaluated, kCompiled };

struct Launch {
  // Takes the trace's arguments and scalars, and makes an empty array for each of its outputs.
  static Launch of(graph::Trace& trace, Tier tier);

  Tier tier;
  std::vector<std::shared_ptr<graph::Data>> arguments;
  std::vector<uint64_t> scalars;
  std::vector<std::shared_ptr<graph::Data>> outputs;
  // In place of Executable::start, if the run has had a head start.
  std::function<Executable::Results(std::span<Memory* const>, std::span<const uint64_t>)> resume;
};

struct Outcome {
  // What went wrong in this run, as opposed to an earlier one.
  std::shared_ptr<Failure> failure;
  // Set if the program's collectives were skipped or carried poisoned values.
  std::shared_ptr<Failure> effects_failure;
};

// Waits for a run to end, and never throws. The program and the launch must live until then.
using Finish = std::function<Outcome()>;

inline Finish finished(Outcome outcome) {
  return [outcome = std::move(outcome)] { return outcome; };
}

// The first native collective of a program.
struct FirstCall : graph::op::Collective {
  // These are equal between processes if the calls are, and if the whole programs are.
  uint64_t fingerprint;
  uint64_t program_fingerprint;
};

class Program {
 public:
  Program(graph::Key key, int64_t number, int64_t op_count)
      : key_(std::move(key)), number_(number), op_count_(op_count) {}
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  const graph::Key& key() const { return key_; }
  int64_t number() const { return number_; }
  int64_t op_count() const { return op_count_; }
  std::string name() const { return "program_" + std::to_string(number_); }

  // Takes no time to speak of. Call it before the program is shared.
  void prepare_evaluator(const Platform& platform, std::span<const uint64_t> births);
  // Null if the program must be compiled.
  const Evaluator* evaluator() const { return evaluator_.get(); }
  // A failure is kept for `run` to report.
  void compile(const Platform& platform) noexcept;

  // These are for a tier that is ready.
  bool has(Tier tier) const { return executable(tier) != nullptr; }
  // A program that did not compile goes on being evaluated, if it can be.
  Tier nearest_to(Tier tier) const { return evaluator_ && !has(tier) ? Tier::kEvaluated : tier; }
  int64_t needed_bytes(Tier tier) const { return has(tier) ? executable(tier)->needed_bytes() : 0; }
  const std::optional<FirstCall>& first_call() const { return first_call_; }
  const Partitioning* partitioning() const {
    return compiled_ ? compiled_->partitioning() : nullptr;
  }
  bool has_checks() const { return has_checks_; }
  // Whether a program with effects would be launched at all.
  bool can_run(const Launch& launch) const;

  // Fills in every output with a buffer or a failure. Only the outputs that depend on a poisoned
  // argument or a bad index are poisoned, and runs are finished in the order of their starts. With
  // a `launch_id`, other replicas count on this launch, so a late failure does not stop it.
  Finish start(const Target& target, const Launch& launch, int launch_id = 0) const noexcept;

  // Poisons every output, with a new error or with one that has been reported already.
  Outcome fail(const Launch& launch, std::exception_ptr error) const;
  Outcome fail_all(const Launch& launch, const std::shared_ptr<Failure>& failure) const;

  // The compile thread's task for this program, if it has had one.
  std::atomic<TaskQueue::Ticket> compile_ticket{0};

 private:
  Finish execute(const Target& target, const Launch& launch, int launch_id) const;
  Outcome finish(const Launch& launch, Executable::Results& results) const noexcept;
  Outcome poison_dependents(const Launch& launch,
                            std::span<const Executable::BrokenCheck> broken_checks) const;
  const Executable* executable(Tier tier) const {
    return tier == Tier::kEvaluated ? evaluator_.get() : compiled_.get();
  }
  bool has_effects() const;

  graph::Key key_;
  int64_t number_;
  int64_t op_count_;
  std::unique_ptr<Evaluator> evaluator_;
  std::unique_ptr<Executable> compiled_;
  std::string compile_error_;
  std::optional<FirstCall> first_call_;
  bool has_checks_ = false;
  mutable std::atomic_flag has_changed_tier_;
};

}  // namespace lockstep::runtime
