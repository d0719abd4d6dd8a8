// One run of a plan.
#pragma once

#include <future>

#include "cpu/evaluator/stretches.h"
#include "runtime/platform.h"

namespace lockstep::cpu::evaluator {

class Evaluation {
 public:
  Evaluation(const Processor& processor, const Plan& plan, std::span<const Stretch> stretches,
             const runtime::Platform& platform);
  Evaluation(const Evaluation&) = delete;
  Evaluation& operator=(const Evaluation&) = delete;
  ~Evaluation();

  // Each of the plan's leaves needs its value before a step takes it.
  void bind(const graph::Record& leaf, Strided value);
  // Takes the memory over if it is donated.
  void bind(const graph::Record& leaf, runtime::Memory& argument);
  const Strided& value(int32_t id) const { return values_[id]; }

  // Takes the next steps while it may, or else all. For `last_joins`, see Crew.
  void advance(const std::function<bool(const Step&)>& may_take = {},
               const std::stop_token& last_joins = {});
  // Takes the steps that are left.
  runtime::Executable::Results finish();

 private:
  void take(const Step& step);
  void take_inputs(const Step& step);
  void keep(const graph::Record& record, std::span<Strided> results);
  void perform(const Step& step);
  Strided first() { return std::move(operands_.front()); }
  Strided view(const graph::Record& record);
  Strided compute(const Step& step);
  Strided join(const Step& step, IntSpan order) const;
  Strided reinterpret(Strided x, graph::Shape shape) const;
  void check(const graph::Record& record);
  void call(const Step& step);
  void finish_call();
  bool is_followed_by_other_work(const Step& step) const;
  void guard(const Step& effect);
  runtime::Memory hand_over(Strided x, graph::Shape shape) const;

  const Processor& processor_;
  const Plan& plan_;
  std::span<const Stretch> stretches_;
  const runtime::Platform& platform_;
  const Step* next_;
  std::vector<Strided> values_;
  Arrays operands_;
  runtime::Executable::Results results_;
  std::exception_ptr stopping_verdict_;
  // Of the one call that may still be running, and its arrays.
  std::future<void> completion_;
  Arrays lent_;
};

}  // namespace lockstep::cpu::evaluator
