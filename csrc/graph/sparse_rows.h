// The gradient of a `sparse=True` embedding: a table that is -0.0 but for the rows that were looked
// up. No sum of gradients gives -0.0, so an optimizer can tell the absent rows from those of zeros.
//
// It is an ordinary pending value. Whoever knows it for what it is can work on its rows alone, and
// leave the table uncomputed.
#pragma once

#include <optional>

#include "graph/node.h"

namespace lockstep::graph {

struct SparseRows {
  // A smaller table is as quickly passed over.
  static bool suits(Shape shape) { return shape.rank() == 2 && shape.size() >= (1 << 14); }
  // Also for one that was negated or scaled, whose absent rows stay absent as in eager. Nothing if
  // it has more rows than half the table. Call it under the device's mutex.
  static std::optional<SparseRows> of(const Value& x);

  Value whole() const;
  Value added_to(const Value& table) const;
  SparseRows followed_by(const SparseRows& more) const;

  Shape shape;
  // Indices may repeat, and then their rows add up. Both are empty if all rows are absent.
  Value indices;
  Value rows;
  // Then it has no rows, and the table is +0.0.
  bool was_zeroed = false;
};

}  // namespace lockstep::graph
