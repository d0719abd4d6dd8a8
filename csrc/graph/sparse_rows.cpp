#include "graph/sparse_rows.h"

#include <bit>

#include "graph/arithmetic.h"

namespace lockstep::graph {
namespace {

constexpr double kAbsent = -0.0;

// A user's numbers are scalars, so only `whole` makes this constant.
bool is_absent(const Value& x) {
  return x.node().op == Op::kConstant &&
         x.node().as<op::Constant>().word == std::bit_cast<int64_t>(kAbsent);
}

std::optional<SparseRows> filled(const Node& node) {
  if (node.op != Op::kBroadcast) return std::nullopt;
  const Node& fill = node.operands.front().node();
  const bool was_zeroed = fill.applies(Primitive::kNegate);
  if (!is_absent((was_zeroed ? fill : node).operands.front())) return std::nullopt;
  return SparseRows{.shape = node.shape(), .was_zeroed = was_zeroed};
}

std::optional<SparseRows> scattered(const Node& node) {
  const auto how = node.as<op::Scatter>();
  const Value& rows = node.operands[2];
  const bool matches = filled(node.operands[0].node()) && how.combiner == Combiner::kSum &&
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
    default: return filled(x.node());
  }
}

Value SparseRows::whole() const {
  const Value absent = constant(shape.dtype(), kAbsent);
  // Other zeros, such as a new weight's, must not be taken for these.
  return added_to(broadcast(was_zeroed ? -absent : absent, shape.dims()));
}

Value SparseRows::added_to(const Value& table) const {
  return rows ? scatter_add(table, {indices}, Ints{0}, rows) : table;
}

SparseRows SparseRows::followed_by(const SparseRows& more) const {
  if (!rows || !more.rows) return rows ? *this : more;
  return {shape, concatenate({indices, more.indices}, 0), concatenate({rows, more.rows}, 0)};
}

}  // namespace lockstep::graph
