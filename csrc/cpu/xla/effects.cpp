#include "cpu/xla/effects.h"

#include "cpu/xla/ffi.h"
#include "graph/builder.h"
#include "graph/passes/overlap.h"
#include "runtime/array.h"

namespace lockstep::cpu {
namespace {

// The parameters are a list with the range of an index check, and then the letters of the text.
constexpr const char* kGuard = "lockstep.guard";

class Watched final : public runtime::Executable {
 public:
  Watched(std::unique_ptr<Executable> inner, Guards& guards)
      : inner_(std::move(inner)), guards_(guards) {}

  Results start(const runtime::Target& target, std::span<runtime::Memory* const> arguments,
                std::span<const uint64_t> scalars, int launch_id) const override {
    try {
      Results results = inner_->start(target, arguments, scalars, launch_id);
      results.wait();
      // A guard that stopped nothing, for want of peers, found no more than the extremes tell.
      guards_.take_verdict();
      return results;
    } catch (const std::exception&) {
      if (const std::exception_ptr verdict = guards_.take_verdict())
        throw runtime::StoppedByCheck(verdict);
      throw;
    }
  }

  int64_t needed_bytes() const override { return inner_->needed_bytes(); }
  uint64_t fingerprint() const override { return inner_->fingerprint(); }

 private:
  std::unique_ptr<Executable> inner_;
  Guards& guards_;
};

}  // namespace

graph::Function mark_overlaps(const graph::Function& function) {
  if (function.effects.empty()) return function;
  const auto overlapping = find_overlapping_calls(function);
  return rewrite(function, [&](const graph::Node& node, graph::Values operands) {
    if (node.op != graph::Op::kCustomCall || !node.has_effect())
      return rebuild(node, std::move(operands));
    const auto [target, in_place, parameters] = node.as<graph::op::CustomCall>();
    const graph::Ints mark{overlapping.contains(&node) ? 1 : 0};
    return custom_call(target, std::move(operands), node.shapes(), graph::joined(parameters, mark),
                       in_place);
  });
}

Guards::Guards(const pjrt::Plugin& plugin, StopEffects stop_effects)
    : stop_effects_(std::move(stop_effects)) {
  register_kernel(plugin, kGuard, [this](const kernels::Call& call) { inspect(call); });
}

graph::Value Guards::record(const graph::op::Check& check, const graph::Value& extremes,
                            const graph::Value& token) {
  graph::Ints parameters = encoding::encode(
      check.is_of_indices ? graph::Ints{check.lowest, check.highest} : graph::Ints());
  for (const char letter : std::string_view(check.text)) parameters.push_back(letter);
  return custom_call(kGuard, {extremes, token}, std::array{token.shape()}, parameters).front();
}

void Guards::inspect(const kernels::Call& call) {
  const auto range = encoding::decode<graph::IntSpan>(call.parameters);
  const std::string text(range.end(), call.parameters.end());
  const auto check = range.empty() ? graph::op::Check{text.c_str(), false, 0, 0}
                                   : graph::op::Check{text.c_str(), true, range[0], range[1]};
  const auto* extremes = reinterpret_cast<const int64_t*>(call.operands.front().data);
  if (const std::exception_ptr verdict = runtime::verdict_of(check, extremes[0], extremes[1])) {
    const std::scoped_lock lock(mutex_);
    if (!verdict_) verdict_ = verdict;
    stop_effects_(runtime::Failure(verdict).message());
  }
}

std::unique_ptr<runtime::Executable> Guards::watch(
    std::unique_ptr<runtime::Executable> executable) {
  return std::make_unique<Watched>(std::move(executable), *this);
}

std::exception_ptr Guards::take_verdict() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(verdict_, nullptr);
}

}  // namespace lockstep::cpu
