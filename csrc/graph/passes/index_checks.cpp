#include "graph/passes/index_checks.h"

#include "graph/arithmetic.h"
#include "graph/collectives.h"

namespace lockstep::graph {
namespace {

// Returns the extremes over all members of `call`, and the next token. They travel as 32-bit words,
// since a TPU may refuse a maximum of 64.
Values share_extremes(const Value& extremes, op::Collective call, const Value& token) {
  call.kind = op::Collective::Kind::kAllGather;
  const Value words = reinterpret(extremes, DType::kU32);
  const Values shared = collective(call, reshape(words, Ints{1, words.size()}), token);
  const Value table = reshape(reinterpret(flatten(shared.front()), DType::kI64),
                              Ints{std::ssize(call.members), extremes.size() / 2, 2});
  const auto over_members = [&](Combiner which, int64_t column) {
    return reduce(which, narrow(table, 2, column, 1), Ints{0});
  };
  const Values columns{over_members(Combiner::kMin, 0), over_members(Combiner::kMax, 1)};
  return {flatten(concatenate(columns, 1)), shared.back()};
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
      // Flattening them would gather any split but that of the first dim.
      const Value& indices = operands.front();
      const auto extreme = [&](Combiner which) {
        return flatten(reduce(which, indices, range(0, indices.rank())));
      };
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
