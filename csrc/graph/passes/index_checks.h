// XLA clamps an index that is out of range. To raise instead, a program also returns the extremes
// of every value that is checked, and the runtime inspects them.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

std::vector<const Node*> find_checks(const Function& function);

// Takes a check, the vector of its two extremes and a token, and returns the next token.
using Guard = std::function<Value(const op::Check&, const Value& extremes, const Value& token)>;

// If `function` has checks, appends an output with the least and greatest value of each, in the
// order of find_checks.
//
// That is too late for an effect, since peers would already have numbers made from a clamped index.
// So `guard` precedes a custom call with an effect, for each check that the call depends on.
// Nothing can stop a native collective, so there the extremes are taken over all members, and each
// of them raises.
Function lower_checks(const Function& function, const Guard& guard = {});

}  // namespace lockstep::graph
