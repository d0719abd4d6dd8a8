#include "runtime/forecast.h"

namespace lockstep::runtime {
namespace {

// A shorter program would gain less than it costs to wake a thread once more.
constexpr double kLongSeconds = 1e-3;
constexpr int kMostShortPrograms = 16;

}  // namespace

void Forecast::follow(const graph::Value& value, uint64_t since) {
  const graph::Value* source = &value;
  while (source->is_pending() && source->node().birth >= since && !source->node().operands.empty())
    source = &source->node().operands.front();
  if (!source->is_pending()) note(source->result().data, source->shape());

  // A short program would have to wait for it, and could overwrite what it reads.
  if (guess_ && !head_start_ && now_.short_programs == last_.short_programs)
    head_start_ = std::make_shared<HeadStart>(target_, queue_, *guess_);
  const size_t count = head_start_ ? std::min(now_.readings.size(), last_.readings.size()) : 0;
  for (; offered_readings_ < count; ++offered_readings_) {
    const Reading& found = now_.readings[offered_readings_];
    const Reading& expected = last_.readings[offered_readings_];
    if (expected.argument == kNone) continue;
    if (auto contents = found.contents.lock(); contents && found.shape == expected.shape) {
      head_start_->offer(expected.argument, std::move(contents));
    } else {
      head_start_->halt();
    }
  }
}

void Forecast::note(const std::shared_ptr<graph::Data>& contents, graph::Shape shape) {
  if (reading_of(contents) != nullptr) return;
  array(contents).reading = first_reading_ + std::ssize(now_.readings);
  now_.readings.push_back({contents, shape});
}

Forecast::Reading* Forecast::reading_of(const std::shared_ptr<graph::Data>& contents) {
  const int64_t place = array(contents).reading - first_reading_;
  return place >= 0 ? &now_.readings[place] : nullptr;
}

void Forecast::on_cut(const std::shared_ptr<const Program>& program, Launch& launch,
                      std::span<const graph::Value> outputs) {
  if (head_start_) std::exchange(head_start_, nullptr)->hand_to(*program, launch);
  const bool is_evaluated = launch.tier == Tier::kEvaluated;
  if (is_evaluated && program->evaluator()->estimate().run_seconds < kLongSeconds) {
    if (!last_.program) return;
    if (now_.short_programs < kMostShortPrograms) {
      note_short(*program, launch, outputs);
      return;
    }
  } else if (is_evaluated && target_.platform.settings().has_spare_thread()) {
    learn(program, launch);
    return;
  }
  drop_step();
  last_ = {};
  guess_.reset();
}

void Forecast::note_short(const Program& program, const Launch& launch,
                          std::span<const graph::Value> outputs) {
  ++now_.short_programs;
  auto argument = launch.arguments.begin();
  for (const graph::Record& record : graph::records_of(program.key())) {
    if (record.op() != graph::Op::kData) continue;
    Reading* const reading = reading_of(*argument++);
    const bool is_donated = record.is_flagged();
    if (reading != nullptr && is_donated) reading->contents.reset();
  }
  for (size_t i = 0; i < outputs.size(); ++i) note(launch.outputs[i], outputs[i].shape());
}

void Forecast::learn(const std::shared_ptr<const Program>& program, const Launch& launch) {
  now_.program = program;
  now_.scalars = launch.scalars;
  now_.changes.resize(launch.scalars.size());
  guess_ = program == last_.program ? std::optional(guess_after(launch)) : std::nullopt;
  last_ = std::exchange(now_, {});
  first_reading_ += std::ssize(last_.readings);
  drop_step();
}

HeadStart::Guess Forecast::guess_after(const Launch& launch) {
  const size_t count = launch.scalars.size();
  HeadStart::Guess guess{now_.program, std::vector<bool>(launch.arguments.size()),
                         std::vector<std::optional<uint64_t>>(count)};
  for (size_t i = 0; i < launch.arguments.size(); ++i) {
    Reading* const reading = reading_of(launch.arguments[i]);
    if (reading != nullptr) reading->argument = static_cast<int64_t>(i);
    guess.is_expected[i] = reading != nullptr;
  }
  for (size_t i = 0; i < count; ++i) {
    now_.changes[i] = launch.scalars[i] - last_.scalars[i];
    if (now_.changes[i] == last_.changes[i]) guess.scalars[i] = launch.scalars[i] + now_.changes[i];
  }
  return guess;
}

void Forecast::drop_step() {
  halt();
  head_start_ = nullptr;
  first_reading_ += std::ssize(now_.readings);
  offered_readings_ = 0;
  now_ = {};
}

}  // namespace lockstep::runtime
