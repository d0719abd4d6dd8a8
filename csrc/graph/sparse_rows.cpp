#include "graph/sparse_rows.h"

#include <bit>

#include "graph/arithmetic.h"

namespace lockstep::graph {
namespace {

constexpr double kAbsent = -0.0;

// A user's numbers are scalars, so only `whole` makes this constant.
bool is_all_absent(const Value& x) {
  if (x.node().op != Op::kBroadcast) return false;
  const Node& fill = x.node().operands.front().node();
  return fill.op == Op::kConstant &&
         fill.as<op::Constant>().word == std::bit_cast<int64_t>(kAbsent);
}

std::optional<SparseRows> scattered(const Node& node) {
  const auto how = node.as<op::Scatter>();
  const Value& rows = node.operands[2];
  const bool matches = is_all_absent(node.operands[0]) && how.combiner == Combiner::kSum &&
                       how.dims.front() == 0 && how.dims.size() == 1 && rows.rank() == 2 &&
                       2 * rows.size() <= node.shape().size();
  if (!matches) return std::nullopt;
  return SparseRows{node.shape(), flatten(node.operands[1]), rows};
}

std::optional<SparseRows> scaled(const Node& node) {
  const Primitive primitive = node.as<op::Elementwise>().primitive;
  if (primitive != Primitive::kMultiply && primitive != Primitive::kDivide &&
      primitive != Primitive::kNegate)
    return std::nullopt;
  const Values& operands = node.operands;
  const size_t table = primitive == Primitive::kMultiply && operands[0].rank() == 0 ? 1 : 0;
  if (operands.size() == 2 && operands[1 - table].rank() != 0) return std::nullopt;
  std::optional<SparseRows> sparse = SparseRows::of(operands[table]);
  if (sparse && sparse->rows) {
    Values on_rows = operands;
    on_rows[table] = sparse->rows;
    sparse->rows = node.remake(sparse->rows.shape(), std::move(on_rows));
  }
  return sparse;
}

}  // namespace

std::optional<SparseRows> SparseRows::of(const Value& x) {
  if (!suits(x.shape())) return std::nullopt;
  switch (x.node().op) {
    case Op::kScatter: return scattered(x.node());
    case Op::kElementwise: return scaled(x.node());
    default: return is_all_absent(x) ? std::optional(SparseRows{x.shape()}) : std::nullopt;
  }
}

Value SparseRows::whole() const {
  return added_to(broadcast(constant(shape.dtype(), was_zeroed ? 0 : kAbsent), shape.dims()));
}

Value SparseRows::added_to(const Value& table) const {
  return rows ? scatter_add(table, {indices}, Ints{0}, rows) : table;
}

SparseRows SparseRows::followed_by(const SparseRows& more) const {
  if (!rows || !more.rows) return rows ? *this : more;
  return {shape, concatenate({indices, more.indices}, 0), concatenate({rows, more.rows}, 0)};
}

}  // namespace lockstep::graph
