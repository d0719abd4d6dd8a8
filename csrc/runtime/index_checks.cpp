#include "runtime/index_checks.h"

#include <mutex>
#include <stdexcept>

#include "graph/arithmetic.h"
#include "pjrt/ffi.h"
#include "runtime/array.h"

namespace lockstep::runtime {
namespace {

constexpr const char* kGuard = "lockstep.guard";

struct Guards {
  std::function<void(const std::string&)> stop_effects;
  std::mutex mutex;
  std::exception_ptr verdict;
};

Guards& guards() {
  static Guards& instance = *new Guards;
  return instance;
}

// The parameters are the size of the range, the range, and the letters of the name.
graph::Value guard(const graph::Node& check, const graph::Value& extremes,
                   const graph::Value& token) {
  graph::Ints parameters =
      graph::joined(graph::Ints{std::ssize(check.attributes)}, check.attributes);
  for (const char letter : std::string_view(check.name)) parameters.push_back(letter);
  return custom_call(kGuard, {extremes, token}, std::array{token.shape()}, parameters).front();
}

void guard_kernel(const pjrt::HostCall& call) {
  const graph::IntSpan range = call.parameters().subspan(1, call.parameters().front());
  const IndexCheck check{{range.end(), call.parameters().end()}, {range.begin(), range.end()}};
  const auto* extremes = reinterpret_cast<const int64_t*>(call.operand(0).data);
  if (const std::exception_ptr verdict = check.verdict(extremes[0], extremes[1])) {
    const std::scoped_lock lock(guards().mutex);
    if (!guards().verdict) guards().verdict = verdict;
    guards().stop_effects(Failure(verdict).message());
  }
}

}  // namespace

std::exception_ptr IndexCheck::verdict(int64_t least, int64_t greatest) const {
  if (range.empty() ? greatest == 0 : least >= range[0] && greatest <= range[1]) return nullptr;
  const std::string advice =
      ". Ops on xla tensors run later than they are called, so look before this line.";
  if (range.empty()) return std::make_exception_ptr(std::runtime_error(name + advice));
  return std::make_exception_ptr(std::out_of_range(
      name + ": index " + std::to_string(least < range[0] ? least : greatest) +
      " is out of bounds for a dimension of size " + std::to_string(range[1] + 1) + advice));
}

std::vector<const graph::Node*> find_index_checks(const graph::Function& function) {
  std::vector<const graph::Node*> checks;
  for (const graph::Node* node : function.nodes()) {
    if (node->op == graph::Op::kCheckIndex) checks.push_back(node);
  }
  return checks;
}

graph::Function lower_index_checks(const graph::Function& function) {
  graph::Values extremes;
  std::vector<const graph::Node*> checks;
  size_t guarded = 0;
  // Effects are visited first, so the checks that come before one are those that it depends on.
  graph::Function result = rewrite(function, [&](const graph::Node& node, graph::Values operands) {
    if (node.op == graph::Op::kCheckIndex) {
      const graph::Value indices = flatten(operands.front());
      const auto extreme = [&](graph::Combiner which) {
        return flatten(reduce(which, indices, graph::Ints{0}));
      };
      extremes.push_back(
          graph::concatenate({extreme(graph::Combiner::kMin), extreme(graph::Combiner::kMax)}, 0));
      checks.push_back(&node);
      return operands;
    }
    if (node.op == graph::Op::kCustomCall && !operands.empty() &&
        operands.back().dtype() == graph::DType::kToken) {
      for (; guarded < checks.size(); ++guarded)
        operands.back() = guard(*checks[guarded], extremes[guarded], operands.back());
    }
    return rebuild(node, std::move(operands));
  });
  if (!extremes.empty()) result.outputs.push_back(concatenate(extremes, 0));
  return result;
}

graph::Function lower_index_checks(const graph::Function& function, graph::Collective call) {
  graph::Function result = lower_index_checks(function);
  if (result.outputs.size() == function.outputs.size()) return result;
  graph::Value& extremes = result.outputs.back();
  // Complementing the least of each pair lets one maximum serve for both.
  const graph::Value one = integer_constant(extremes.dtype(), 1);
  const graph::Value flips = (iota(extremes.shape(), 0) & one) - one;
  call.kind = graph::Collective::Kind::kAllReduce;
  call.combiner = graph::Combiner::kMax;
  const graph::Values shared = call.apply(extremes ^ flips, result.effects.front());
  extremes = shared.front() ^ flips;
  result.effects = {shared.back()};
  return result;
}

void register_guard_kernel(const pjrt::Plugin& plugin,
                           std::function<void(const std::string&)> stop_effects) {
  guards().stop_effects = std::move(stop_effects);
  pjrt::register_kernel<guard_kernel>(plugin, kGuard);
}

std::exception_ptr take_guard_verdict() {
  const std::scoped_lock lock(guards().mutex);
  return std::exchange(guards().verdict, nullptr);
}

}  // namespace lockstep::runtime
