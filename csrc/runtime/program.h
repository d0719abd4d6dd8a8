// One cut's structure, prepared once and run many times.
#pragma once

#include <optional>

#include "graph/collectives.h"
#include "graph/trace.h"
#include "runtime/array.h"
#include "runtime/target.h"

namespace lockstep::runtime {

struct Launch {
  // Takes the trace's arguments and scalars, and makes an empty array for each of its outputs.
  static Launch of(graph::Trace& trace);

  std::vector<std::shared_ptr<graph::Data>> arguments;
  std::vector<uint64_t> scalars;
  std::vector<std::shared_ptr<graph::Data>> outputs;
};

struct Outcome {
  // What went wrong in this run, as opposed to an earlier one.
  std::shared_ptr<Failure> failure;
  // Set if the program's collectives were skipped or carried poisoned values.
  std::shared_ptr<Failure> effects_failure;
};

// The first native collective of a program.
struct FirstCall : graph::op::Collective {
  // These are equal between processes if the calls are, and if the whole programs are.
  uint64_t fingerprint;
  uint64_t program_fingerprint;
};

class Program {
 public:
  Program(graph::Key key, int64_t number) : key_(std::move(key)), number_(number) {}

  const graph::Key& key() const { return key_; }
  int64_t number() const { return number_; }

  // A failure is kept for `run` to report.
  void prepare(const Platform& platform) noexcept;

  // These three are for a program that has been prepared.
  int64_t needed_bytes() const { return executable_ ? executable_->needed_bytes() : 0; }
  const std::optional<FirstCall>& first_call() const { return first_call_; }
  // Whether a program with effects would be launched at all.
  bool can_run(const Launch& launch) const;

  // Fills in every output with a buffer or a failure. Only the outputs that depend on a poisoned
  // argument or a bad index are poisoned.
  Outcome run(const Target& target, const Launch& launch) const noexcept;

  // Poisons every output, with a new error or with one that has been reported already.
  Outcome fail(const Launch& launch, std::exception_ptr error) const;
  Outcome fail_all(const Launch& launch, const std::shared_ptr<Failure>& failure) const;

  // The compile thread's task for this program.
  TaskQueue::Ticket prepared = 0;

 private:
  Outcome execute(const Target& target, const Launch& launch) const;
  Outcome poison_dependents(const Launch& launch,
                            std::vector<std::shared_ptr<Failure>> bad_checks) const;
  std::string name() const { return "program_" + std::to_string(number_); }

  graph::Key key_;
  int64_t number_;
  std::unique_ptr<Executable> executable_;
  std::string compile_error_;
  std::vector<graph::Shape> parameter_shapes_;
  std::vector<graph::op::Check> checks_;
  bool has_effects_ = false;
  std::optional<FirstCall> first_call_;
};

}  // namespace lockstep::runtime
