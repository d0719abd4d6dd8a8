// A loop's body, or other work that recurs, lifted out of the recording of one pass.
//
// A recording starts from placeholders: pending nodes of their own, made at the birth `since` or
// later and before all else of the pass. Read it under the device's mutex.
#pragma once

#include "graph/function.h"

namespace lockstep::graph {

// Its nodes are private copies, so no cut changes them.
class Body {
 public:
  // A loop can hold none, so there they become one more output: whether all have passed.
  enum class Checks : uint8_t { kAsOutput, kKept };

  // Adds to `captured` what the pass takes from outside.
  Body(const Values& inputs, const Values& outputs, uint64_t since, Values& captured,
       Checks checks = Checks::kAsOutput);

  // Takes values for the inputs and then the captured ones.
  Values operator()(const Values& given) const;

  std::vector<Shape> output_shapes() const;
  bool has_checks() const { return has_checks_; }
  size_t node_count() const { return nodes_.size(); }

 private:
  Function function_;
  // In the order they were made. The `id` of a result counts those of the parameters and of these.
  std::vector<const Node*> nodes_;
  bool has_checks_ = false;
};

// What the `gradients` of a pass need of its nodes that were made before the birth `backward`: the
// results of costly ones, and any of the `carried` placeholders. They compute the rest again, from
// those and from the other placeholders, which are `at_hand`.
Values find_residuals(const Values& gradients, const Values& carried, const Values& at_hand,
                      uint64_t since, uint64_t backward);

}  // namespace lockstep::graph
