// Which dims of a node's arrays run together, as the letters of an einsum do, and what follows from
// that for the tilings that the plugin's partitioner will choose.
#pragma once

#include <unordered_map>

#include "graph/function.h"
#include "graph/tiling.h"

namespace lockstep::graph {

// A number for each dim of each array. Work may be split along a factor, and a result that lacks
// the factor is then the sum of the parts.
struct Factors {
  static constexpr int64_t kUnsplit = -1;

  std::vector<Ints> operands;
  std::vector<Ints> results;
  // The operand that decides where they disagree.
  size_t leader = 0;
};

// Those of a call, which only its platform knows. With none it runs whole on every device.
using CallFactors = std::optional<Factors> (*)(const Node&);

// Follows tilings forwards through a function. A poor guess costs only communication.
class TilingGuesser {
 public:
  TilingGuesser(const Function& function, int64_t devices, CallFactors call_factors = nullptr);

  struct Plan {
    // The tiling of an array with these factors.
    const Tiling* tiling(IntSpan dims) const;
    // The joint split of the factors that such an array lacks.
    Split lacking(IntSpan dims) const;

    Factors factors;
    // Only the factors that are split.
    std::unordered_map<int64_t, Split> splits;
    int64_t devices;
    bool is_even = true;
  };
  // Null if the node's work is not split, or is manual.
  const Plan* plan(const Node& node) const;
  const Tiling* tiling(const Value& x) const;
  // Its size before it was broadcast, or 0 if nothing is known of it.
  int64_t weight(const Value& x) const { return guess(x).weight; }

 private:
  struct Guess {
    const Tiling* tiling = nullptr;
    // The heavier of two operands stays where it is.
    int64_t weight = 0;
  };

  void visit(const Node& node);
  Plan choose(const Node& node, Factors factors) const;
  Guess guess(const Value& x) const;

  int64_t devices_;
  CallFactors call_factors_;
  std::unordered_map<const Result*, Guess> guesses_;
  std::unordered_map<const Node*, Plan> plans_;
};

}  // namespace lockstep::graph
