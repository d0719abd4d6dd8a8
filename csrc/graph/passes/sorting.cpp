#include "graph/passes/sorting.h"

#include "graph/arithmetic.h"

namespace lockstep::graph {
namespace {

Value ranking_of(const Value& x) {
  const int64_t bytes = byte_size(x.dtype());
  const DType wide = bytes == 4 ? DType::kU32 : DType::kU64;
  const DType dtype = bytes == 2 ? DType::kU16 : wide;
  const Value bits = reshape(reinterpret(flatten(x), dtype), x.dims());
  const Value sign =
      integer_constant(dtype, std::bit_cast<int64_t>(uint64_t{1} << ((8 * bytes) - 1)));
  const Value size = bits & ~sign;
  return select(is_nan(x), highest(dtype), select(bits >= sign, sign - size, sign + size));
}

}  // namespace

Function sort_by_integers(const Function& function) {
  return rewrite(function, [](const Node& node, Values operands) {
    if (node.op != Op::kSort || !is_float(node.shape().dtype()))
      return rebuild(node, std::move(operands));
    const Value& x = operands.front();
    const auto [dim, descending] = node.as<op::Sort>();
    const Value sources = sort(ranking_of(x), dim, descending)[1];
    Values places;
    for (int64_t each = 0; each < x.rank(); ++each)
      places.push_back(each == dim ? sources : iota(sources.shape(), each));
    return Values{gather(x, places, range(0, x.rank())), sources};
  });
}

}  // namespace lockstep::graph
