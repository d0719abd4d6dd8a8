#include "graph/passes/index_checks.h"

#include "graph/arithmetic.h"
#include "graph/collectives.h"

namespace lockstep::graph {
namespace {

// Returns the extremes over all members of `call`, and the next token.
Values share_extremes(const Value& extremes, op::Collective call, const Value& token) {
  // Complementing the least of each pair lets one maximum serve for both.
  const Value one = integer_constant(extremes.dtype(), 1);
  const Value flips = (iota(extremes.shape(), 0) & one) - one;
  call.kind = op::Collective::Kind::kAllReduce;
  call.combiner = Combiner::kMax;
  const Values shared = collective(call, extremes ^ flips, token);
  return {shared.front() ^ flips, shared.back()};
}

}  // namespace

std::vector<const Node*> find_checks(const Function& function) {
  std::vector<const Node*> checks;
  for (const Node* node : function.nodes()) {
    if (node->op == Op::kCheck) checks.push_back(node);
  }
  return checks;
}

Function lower_checks(const Function& function, const Guard& guard) {
  Values extremes;
  std::vector<op::Check> checks;
  size_t guarded = 0;
  // Effects are visited first, so the checks that come before one are those that it depends on.
  Function result = rewrite(function, [&](const Node& node, Values operands) {
    if (node.op == Op::kCheck) {
      const Value indices = flatten(operands.front());
      const auto extreme = [&](Combiner which) { return flatten(reduce(which, indices, Ints{0})); };
      extremes.push_back(concatenate({extreme(Combiner::kMin), extreme(Combiner::kMax)}, 0));
      checks.push_back(node.as<op::Check>());
      return operands;
    }
    if (node.op == Op::kCustomCall && node.has_effect()) {
      expect(guard != nullptr, "a platform guards its own effects");
      for (; guarded < checks.size(); ++guarded)
        operands.back() = guard(checks[guarded], extremes[guarded], operands.back());
    }
    return rebuild(node, std::move(operands));
  });
  if (extremes.empty()) return result;
  Value all = concatenate(extremes, 0);
  if (const auto calls = find_collectives(function); !calls.empty()) {
    const Values shared =
        share_extremes(all, calls.front()->as<op::Collective>(), result.effects.front());
    all = shared.front();
    result.effects = {shared.back()};
  }
  result.outputs.push_back(std::move(all));
  return result;
}

}  // namespace lockstep::graph
