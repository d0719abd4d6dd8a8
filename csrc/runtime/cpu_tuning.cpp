#include "runtime/cpu_tuning.h"

#include <malloc.h>

#include <climits>

#include "graph/builder.h"

namespace lockstep::runtime {
namespace {

using graph::Ints;
using graph::Value;

constexpr int64_t kLanes = 16;

// XLA vectorises a reduction only across the last dim, not along it. So the last dim is folded
// into lanes that are reduced side by side, and a barrier keeps the two stages from being merged.
graph::Values reduce_in_lanes(const graph::Node& node, graph::Values operands) {
  if (node.op != graph::Op::kReduce) return rebuild(node, std::move(operands));
  const Value x = operands[0];
  const int64_t last = x.rank() - 1;
  if (node.attributes.back() != last || x.dim(last) < 2 * kLanes || x.dim(last) % kLanes != 0) {
    return rebuild(node, std::move(operands));
  }
  const auto reduce_to = [&](const Value& input, graph::Shape shape, Ints dims) {
    return graph::Node::make(graph::Op::kReduce, shape, {input, operands[1]}, std::move(dims),
                             node.name);
  };
  Ints folded = x.dims();
  folded.back() /= kLanes;
  folded.push_back(kLanes);
  const graph::Shape result = node.results().front().shape;
  const Value lanes = reduce_to(
      reshape(x, folded), {x.dtype(), graph::joined(result.dims(), Ints{kLanes})}, node.attributes);
  return {reduce_to(barrier(lanes), result, {result.rank()})};
}

}  // namespace

pjrt::Options cpu_compiler_options() {
  // With fast min/max, a max-reduce drops NaN.
  return {{"xla_cpu_enable_fast_min_max", false}};
}

graph::Function tune_for_cpu(const graph::Function& function) {
  return rewrite(function, reduce_in_lanes);
}

void keep_freed_memory() {
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, INT_MAX);
  mallopt(M_ARENA_MAX, 1);
}

}  // namespace lockstep::runtime
