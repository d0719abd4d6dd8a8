#include "cpu/ops/patterns.h"

#include <algorithm>

#include "graph/arithmetic.h"
#include "runtime/process.h"

namespace lockstep::cpu {
namespace {

using graph::DType;
using graph::Node;
using graph::Op;
using graph::Primitive;
using graph::Value;
using graph::Values;

template <class Match>
auto found_by(const Match& match) -> decltype(match()) {
  if (runtime::platform().settings().partitions) return {};
  return runtime::device().inspect(match);
}

Value before_conversion(const Value& x, DType from) {
  const bool matches =
      x.node().applies(Primitive::kConvert) && x.node().operands[0].dtype() == from;
  return matches ? x.node().operands[0] : Value();
}

// For two values of rank 0 and one dtype.
bool are_one_number(const Value& a, const Value& b) {
  using graph::op::Scalar;
  return &a.result() == &b.result() || (a.node().op == Op::kScalar && b.node().op == Op::kScalar &&
                                        a.node().as<Scalar>().bits == b.node().as<Scalar>().bits);
}

// The vector of which a matrix repeats an element in each row.
Value per_row(const Value& x) {
  const Node& node = x.node();
  const bool is_column = x.rank() == 2 && node.op == Op::kBroadcast &&
                         node.operands[0].dims() == graph::Ints{x.dim(0)} &&
                         node.as<graph::op::Broadcast>().placement[0] == 0;
  return is_column ? node.operands[0] : Value();
}

std::optional<WindowInZeros> updated_window(const Node& node) {
  constexpr int64_t kMostWindows = 4;
  const Value& whole = node.operands[0];
  const Value& update = node.operands[1];
  if (kMostWindows * update.size() < whole.size() || !is_zeros(whole)) return std::nullopt;
  const int64_t dim = std::ranges::mismatch(whole.dims(), update.dims()).in1 - whole.dims().begin();
  const Node& place = node.operands[2 + dim].node();
  if (update.size() / update.dim(dim) * whole.dim(dim) != whole.size() || place.op != Op::kScalar)
    return std::nullopt;
  const auto start = static_cast<int64_t>(place.as<graph::op::Scalar>().bits);
  const Node& inner = update.node();
  const bool is_join =
      inner.op == Op::kConcatenate && inner.as<graph::op::Concatenate>().dim == dim;
  return WindowInZeros{is_join ? inner.operands : Values{update}, dim, start,
                       start + update.dim(dim)};
}

// A reshape must leave the window's dim as it is.
std::optional<WindowInZeros> reshaped(WindowInZeros window, graph::IntSpan from, graph::Ints to) {
  const auto outer = [](graph::IntSpan dims, int64_t dim) {
    return graph::product(dims.first(dim));
  };
  for (int64_t dim = 0; dim < std::ssize(to); ++dim) {
    if (to[dim] != from[window.dim] || outer(to, dim) != outer(from, window.dim)) continue;
    for (Value& part : window.parts) {
      to[dim] = part.dim(window.dim);
      part = reshape(part, to);
    }
    window.dim = dim;
    return window;
  }
  return std::nullopt;
}

std::optional<WindowInZeros> find_window(const Value& x) {
  const Node& node = x.node();
  if (node.op == Op::kDynamicUpdateSlice) return updated_window(node);
  if (node.op != Op::kReshape && !x.node().applies(Primitive::kConvert)) return std::nullopt;
  std::optional<WindowInZeros> window = find_window(node.operands[0]);
  if (!window) return std::nullopt;
  for (Value& part : window->parts) part = convert(part, x.dtype());
  return reshaped(*std::move(window), node.operands[0].dims(), x.dims());
}

}  // namespace

Values as_one_in_each_row(const Value& x) {
  return found_by([&]() -> Values {
    if (x.rank() != 2 || x.dtype() != DType::kF32 || !x.node().applies(Primitive::kSelect))
      return {};
    const Values& choice = x.node().operands;
    const Node& test = choice[0].node();
    const Node& others = choice[2].node();
    if (others.op != Op::kConstant || others.as<graph::op::Constant>().word != 0 ||
        test.op != Op::kCompare ||
        test.as<graph::op::Compare>().direction != graph::Direction::kEqual)
      return {};
    const Node& columns = test.operands[0].node();
    const Value numbers = per_row(choice[1]);
    const Value places = per_row(test.operands[1]);
    const bool matches = numbers && places && places.dtype() == DType::kI64 &&
                         columns.op == Op::kIota && columns.as<graph::op::Iota>().dim == 1;
    return matches ? Values{numbers, places} : Values();
  });
}

Value before_narrowing(const Value& x) {
  return found_by([&] {
    const Value wide = before_conversion(x, DType::kF32);
    return wide && !wide.is_pending() ? wide : Value();
  });
}

Value before_widening(const Value& x) {
  return found_by([&] { return before_conversion(x, DType::kBF16); });
}

Value before_repeating_heads(const Value& x) {
  return found_by([&]() -> Value {
    const Node& merged = (x.node().applies(Primitive::kConvert) ? x.node().operands[0] : x).node();
    if (merged.op != Op::kReshape || merged.operands[0].node().op != Op::kBroadcast) return {};
    const Node& repeated = merged.operands[0].node();
    const graph::Ints& dims = repeated.shape().dims();
    constexpr int64_t kCopies = 2;
    if (dims.size() != 5 ||
        x.dims() != graph::Ints{dims[0], dims[1] * dims[kCopies], dims[3], dims[4]})
      return {};
    const Value& distinct = repeated.operands[0];
    if (distinct.size() * dims[kCopies] != x.size() ||
        std::ranges::count(repeated.as<graph::op::Broadcast>().placement, kCopies) > 0)
      return {};
    return convert(reshape(distinct, graph::Ints{dims[0], dims[1], dims[3], dims[4]}), x.dtype());
  });
}

Values before_scaling(const Values& arrays) {
  return found_by([&]() -> Values {
    Values parts;
    Value factor;
    for (const Value& x : arrays) {
      if (x.dtype() != DType::kF32 || !x.node().applies(Primitive::kMultiply)) return {};
      const Values& both = x.node().operands;
      if (both[1].rank() != 0 || (factor && !are_one_number(factor, both[1]))) return {};
      const Value narrow = before_conversion(both[0], DType::kBF16);
      parts.push_back(narrow ? narrow : both[0]);
      factor = both[1];
    }
    if (factor) parts.push_back(factor);
    return parts;
  });
}

std::optional<WindowInZeros> as_window_in_zeros(const Value& x) {
  return found_by([&] { return find_window(x); });
}

}  // namespace lockstep::cpu
