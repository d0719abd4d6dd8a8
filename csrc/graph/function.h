// A closed graph on its way to the compiler. Its nodes are private copies, so passes need no lock.
#pragma once

#include <functional>

#include "graph/node.h"

namespace lockstep::graph {

struct Function {
  Values parameters;
  std::vector<bool> donated;  // One for each parameter.
  Values scalars;             // kScalar leaves, which a pass must replace before printing.
  Values outputs;
  Values effects;  // The end of the effect chain, if there is one.
  // Once the scalars are a parameter, the bits that each had. A run passes its own for the key's.
  std::vector<uint64_t> scalar_bits;

  // Those that the outputs and effects need, each after its operands.
  std::vector<Node*> nodes() const;
};

// Given a node and its rewritten operands, returns its new results.
using Rewriter = std::function<Values(const Node&, Values)>;

// The rewriter that changes nothing.
Values rebuild(const Node& node, Values operands);

// Applies `rewriter` to every node but the parameters.
Function rewrite(const Function& function, const Rewriter& rewriter);

// For each of the outputs and then the effects, the index of a source that it depends on, or -1.
Ints find_dependents(const Function& function, std::span<const Node* const> sources);

}  // namespace lockstep::graph
