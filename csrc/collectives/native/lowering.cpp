#include "collectives/native/lowering.h"

#include <algorithm>
#include <cmath>

#include "graph/arithmetic.h"
#include "runtime/process.h"

namespace lockstep::collectives {
namespace {

using graph::Combiner;
using graph::DType;
using graph::Ints;
using graph::Value;
using graph::Values;
using transport::Call;
using transport::ReduceOp;
using Pattern = graph::op::Collective::Kind;

// A type that every interconnect can move, and in which adding zeros changes no bit.
DType carrier_of(DType dtype) {
  const int64_t bytes = byte_size(dtype);
  if (bytes == 1) return DType::kU8;
  return bytes == 2 ? DType::kU16 : DType::kU32;
}

Value padded(const Value& vector, int64_t size) {
  return pad(vector, constant_like(vector, 0), Ints{0}, Ints{size - vector.size()});
}

Value end_to_end(const Values& parts, DType dtype) {
  Values vectors;
  for (const Value& part : parts) {
    if (part.size() > 0) vectors.push_back(reinterpret(flatten(part), dtype));
  }
  return vectors.empty() ? graph::zeros({dtype, {0}}) : concatenate(vectors, 0);
}

// DDP reads each member's count by itself, and a fixed start would make that a program for each.
Value part_of(const Value& vector, int64_t start, int64_t size) {
  constexpr int64_t kFewWords = 2;
  return is_integer(vector.dtype()) && size <= kFewWords
             ? dynamic_slice(vector, {graph::index_scalar(start)}, Ints{size})
             : narrow(vector, 0, start, size);
}

Values cut_up(const Value& vector, std::span<const graph::Shape> shapes) {
  Values parts;
  int64_t start = 0;
  for (const graph::Shape shape : shapes) {
    const int64_t size = shape.bytes() / byte_size(vector.dtype());
    parts.push_back(size == 0 ? zeros(shape)
                              : reshape(reinterpret(part_of(vector, start, size), shape.dtype()),
                                        shape.dims()));
    start += size;
  }
  return parts;
}

Combiner combiner_of(ReduceOp op) {
  switch (op) {
    case ReduceOp::kProduct: return Combiner::kProduct;
    case ReduceOp::kMin: return Combiner::kMin;
    case ReduceOp::kMax: return Combiner::kMax;
    case ReduceOp::kSum:
    case ReduceOp::kAverage: return Combiner::kSum;
    default: throw std::logic_error("a bitwise reduction has no combiner");
  }
}

bool is_bitwise(ReduceOp op) { return op >= ReduceOp::kAnd; }

// Combines the rows of a matrix.
Value fold(ReduceOp op, Value rows) {
  if (!is_bitwise(op)) return reduce(combiner_of(op), to_math(rows), Ints{0});
  while (rows.dim(0) > 1) {
    const int64_t half = rows.dim(0) / 2;
    const Value a = narrow(rows, 0, 0, half);
    const Value b = narrow(rows, 0, half, half);
    const Value both = op == ReduceOp::kAnd ? a & b : (op == ReduceOp::kOr ? a | b : a ^ b);
    rows =
        rows.dim(0) % 2 == 0 ? both : graph::concatenate({both, narrow(rows, 0, 2 * half, 1)}, 0);
  }
  return flatten(rows);
}

class Lowering {
 public:
  explicit Lowering(const Call& call)
      : call_(call), device_(runtime::device()), size_(std::ssize(call.members)) {}

  Value all_reduce(const Value& x) const {
    const ReduceOp op = call_.op;
    const DType dtype = x.dtype();
    // A TPU may refuse to combine 64 bits by anything but a sum.
    if (is_bitwise(op) || (byte_size(dtype) >= 8 && combiner_of(op) != Combiner::kSum))
      return convert(fold(op, all_gather(x)), dtype);
    if (dtype == DType::kBool) {
      const bool is_any = op == ReduceOp::kSum || op == ReduceOp::kMax;
      return combine(is_any ? Combiner::kMax : Combiner::kMin, convert(x, DType::kU8)) != 0;
    }
    if (is_float(dtype) && (op == ReduceOp::kMin || op == ReduceOp::kMax)) return extreme(x);
    const Value wide = op == ReduceOp::kAverage ? to_math(x) : x;
    const Value total = combine(combiner_of(op), reinterpret(wide, real_type(wide.dtype())));
    return finish(reinterpret(total, wide.dtype()), dtype);
  }

  Value reduce_scatter(const Value& x) const {
    const Value rows = reshape(x, Ints{size_, x.size() / size_});
    if (x.size() == 0 || !is_float(x.dtype()) || combiner_of(call_.op) != Combiner::kSum)
      return finish(fold(call_.op, move(Pattern::kAllToAll, rows)), x.dtype());
    const Value wide = call_.op == ReduceOp::kAverage ? to_math(rows) : rows;
    return finish(flatten(record(Pattern::kReduceScatter, wide)), x.dtype());
  }

  // Only the root's bits take part, so no other member's NaN can spread.
  Value broadcast(const Value& x) const {
    const Value is_root = graph::scalar(DType::kBool, device_.target().rank == call_.peer ? 1 : 0);
    return combine(Combiner::kSum, select(is_root, reinterpret(x, carrier_of(x.dtype())), 0));
  }

  Value all_gather(const Value& x) const {
    return move(Pattern::kAllGather, reshape(x, Ints{1, x.size()}));
  }

  Value permute(const Value& x) const {
    return flatten(move(Pattern::kPermute, reshape(x, Ints{1, x.size()})));
  }

  // Blocks travel padded to one length.
  Value all_to_all(const Value& x) const {
    const int64_t unit = byte_size(x.dtype());
    const int64_t longest = call_.longest_block.value_or(0);
    const auto are_full = [&](const Ints& lengths) {
      return std::ranges::count(lengths, longest) == size_;
    };
    Values blocks;
    if (!are_full(call_.send_bytes)) {
      int64_t start = 0;
      for (const int64_t bytes : call_.send_bytes) {
        blocks.push_back(padded(narrow(x, 0, start, bytes / unit), longest / unit));
        start += bytes / unit;
      }
    }
    const Value rows =
        reshape(blocks.empty() ? x : concatenate(blocks, 0), Ints{size_, longest / unit});
    Value received = flatten(move(Pattern::kAllToAll, rows));
    if (are_full(call_.receive_bytes)) return received;
    blocks.clear();
    for (int64_t i = 0; i < size_; ++i)
      blocks.push_back(narrow(received, 0, i * longest / unit, call_.receive_bytes[i] / unit));
    return end_to_end(blocks, x.dtype());
  }

 private:
  Value record(Pattern kind, const Value& operand, Combiner combiner = Combiner::kSum) const {
    const graph::op::Collective native{
        kind,        combiner,          {call_.members.begin(), call_.members.end()},
        call_.pairs, call_.description, call_.timeout};
    const auto apply = [&](const Value& token) { return collective(native, operand, token); };
    return device_.record_effect(apply, native.members).front();
  }

  // An empty call is made too, so that the members still compare it.
  Value combine(Combiner combiner, const Value& vector) const {
    const Value operand = vector.size() > 0 ? vector : graph::zeros({vector.dtype(), {1}});
    return narrow(record(Pattern::kAllReduce, operand, combiner), 0, 0, vector.size());
  }

  Value move(Pattern kind, const Value& rows) const {
    const DType carrier = carrier_of(rows.dtype());
    const Ints dims{kind == Pattern::kAllGather ? size_ : rows.dim(0), rows.dim(1)};
    if (rows.size() == 0) {
      record(kind, graph::zeros({carrier, {rows.dim(0), 1}}));
      return graph::zeros({rows.dtype(), dims});
    }
    const Value bits = reinterpret(flatten(rows), carrier);
    const Value moved = record(kind, reshape(bits, Ints{rows.dim(0), bits.size() / rows.dim(0)}));
    return reshape(reinterpret(flatten(moved), rows.dtype()), dims);
  }

  // What a plugin's min and max make of NaN depends on the order of the members, so it goes apart.
  Value extreme(const Value& x) const {
    const Combiner combiner = combiner_of(call_.op);
    const Value neutral = neutral_element(combiner, x.dtype());
    const Value both = combine(
        combiner,
        graph::concatenate({select(is_nan(x), neutral, x), select(is_nan(x), 0, neutral)}, 0));
    return select(narrow(both, 0, x.size(), x.size()) == 0, NAN, narrow(both, 0, 0, x.size()));
  }

  Value finish(const Value& total, DType dtype) const {
    if (call_.op != ReduceOp::kAverage) return convert(total, dtype);
    // The divisor may not fit a narrow integer.
    const Value wide =
        is_integer(dtype) && byte_size(dtype) < 4 ? convert(total, DType::kI32) : total;
    // XLA would multiply by a constant's reciprocal, which rounds twice.
    return convert(wide / convert(graph::index_scalar(size_), wide.dtype()), dtype);
  }

  const Call& call_;
  runtime::Device& device_;
  int64_t size_;
};

}  // namespace

Values record_native_call(const Call& call, const Values& inputs,
                          std::span<const graph::Shape> outputs) {
  DType dtype = inputs.empty() ? outputs.front().dtype() : inputs.front().dtype();
  if (std::ranges::any_of(inputs, [&](const Value& input) { return input.dtype() != dtype; }))
    dtype = DType::kU8;
  const Value x = end_to_end(inputs, dtype);
  const Lowering lowering(call);
  const auto received = [&] {
    switch (call.kind) {
      case transport::Kind::kAllReduce: return lowering.all_reduce(x);
      case transport::Kind::kReduceScatter: return lowering.reduce_scatter(x);
      case transport::Kind::kBroadcast: return lowering.broadcast(x);
      case transport::Kind::kAllGather: return flatten(lowering.all_gather(x));
      case transport::Kind::kAllToAll:
        return call.pairs.empty() ? lowering.all_to_all(x) : lowering.permute(x);
      default: throw std::logic_error(call.description + " is no collective");
    }
  };
  return cut_up(received(), outputs);
}

}  // namespace lockstep::collectives
