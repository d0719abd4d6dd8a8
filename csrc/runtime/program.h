// One cut's structure, compiled once and run many times.
#pragma once

#include <optional>

#include "graph/trace.h"
#include "runtime/array.h"
#include "runtime/index_checks.h"

namespace lockstep::runtime {

struct Launch {
  std::vector<std::shared_ptr<graph::Data>> arguments;
  std::vector<uint64_t> scalars;
  std::vector<std::shared_ptr<graph::Data>> outputs;
};

struct Outcome {
  // What went wrong in this run, as opposed to an earlier one.
  std::shared_ptr<Failure> failure;
  // Set if the program's collectives were skipped or carried spoilt values.
  std::shared_ptr<Failure> effects_failure;
};

class Program {
 public:
  Program(graph::Key key, int64_t number) : key_(std::move(key)), number_(number) {}

  const graph::Key& key() const { return key_; }
  int64_t number() const { return number_; }

  // A failure is kept for `run` to report.
  void compile(const Target& target) noexcept;

  // Fills in every output with a buffer or a failure. Only the outputs that depend on a spoilt
  // argument or a bad index are spoilt.
  Outcome run(const Target& target, const Launch& launch) const noexcept;

  // The compile thread's job for this program.
  JobQueue::Ticket compiled = 0;

 private:
  Outcome execute(const Target& target, const Launch& launch) const;
  Outcome fail_all(const Launch& launch, const std::shared_ptr<Failure>& failure) const;
  Outcome spoil_dependents(const Launch& launch,
                           std::vector<std::shared_ptr<Failure>> bad_checks) const;
  std::string name() const { return "program_" + std::to_string(number_); }

  graph::Key key_;
  int64_t number_;
  std::optional<pjrt::Executable> executable_;
  std::string compile_error_;
  std::vector<graph::Shape> parameter_shapes_;
  std::vector<IndexCheck> checks_;
  bool has_effects_ = false;
};

}  // namespace lockstep::runtime
