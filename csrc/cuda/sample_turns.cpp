#include "cuda/sample_turns.h"

#include <algorithm>

#include "cuda/cudnn_calls.h"
#include "graph/builder.h"
#include "graph/loop.h"

namespace lockstep::cuda {
namespace {

using graph::Op;
using graph::Value;
using graph::Values;
using ops::Heads;

struct Turn {
  Value of(const Value& x) const { return block_of(x, 0, index, samples); }

  Heads of(Heads heads) const {
    for (Value* each : {&heads.q, &heads.k, &heads.v}) *each = of(*each);
    // Enough for a mask that a library has joined from padding and a triangle.
    constexpr int kMostSteps = 8;
    heads.mask = recomputed(heads.mask, kMostSteps);
    return heads;
  }

  // Repeats the last steps that made `x`, since XLA would hold all that a loop takes from outside.
  Value recomputed(const Value& x, int steps) const {
    if (x.rank() == 0 || x.dim(0) == 1) return x;
    const graph::Node& node = x.node();
    const bool is_repeat = node.op == Op::kBroadcast;
    if (steps == 0 || (!is_repeat && node.op != Op::kElementwise && node.op != Op::kCompare))
      return of(x);
    Values operands = node.operands;
    if (!is_repeat || std::ranges::count(node.as<graph::op::Broadcast>().placement, 0) > 0) {
      for (Value& operand : operands) operand = recomputed(operand, steps - 1);
    }
    graph::Ints dims = x.dims();
    dims[0] = samples;
    return node.remake({x.dtype(), dims}, std::move(operands));
  }

  Value index;
  int64_t samples;
};

Values in_turns(int64_t samples, const std::vector<graph::Shape>& results,
                const std::function<Values(const Turn&)>& call) {
  Values blank;
  for (const graph::Shape shape : results) blank.push_back(zeros(shape));
  return loop(blank.front().dim(0) / samples, blank, [&](const Value& index, const Values& done) {
    Values next = call({index, samples});
    for (size_t i = 0; i < next.size(); ++i) next[i] = with_block(done[i], 0, index, next[i]);
    return next;
  });
}

}  // namespace

int64_t samples_per_turn(const Heads& heads) {
  const int64_t batch = heads.q.dim(0);
  if (!heads.mask || bias_shape(heads).dims()[0] == 1) return batch;
  // A smaller saving is not worth the launches.
  constexpr int64_t kLittleBytes = int64_t{32} << 20;
  const int64_t room = std::max(heads.q.shape().bytes(), kLittleBytes);
  const int64_t bytes_per_sample = bias_shape(heads).bytes() / batch;
  int64_t chosen = batch;
  for (int64_t samples = batch - 1;
       samples >= fewest_samples(heads) && chosen * bytes_per_sample > room; --samples) {
    if (batch % samples == 0) chosen = samples;
  }
  return chosen;
}

Values attention_in_turns(const Heads& heads, int64_t per_turn) {
  if (per_turn == heads.q.dim(0)) return cudnn_attention(heads);
  return in_turns(per_turn, {heads.q.shape(), log_total_shape(heads)},
                  [&](const Turn& turn) { return cudnn_attention(turn.of(heads)); });
}

Values attention_backward_in_turns(const Heads& heads, int64_t per_turn,
                                   const ops::AttentionGradient& given) {
  if (per_turn == heads.q.dim(0)) return cudnn_attention_backward(heads, given);
  return in_turns(
      per_turn, {heads.q.shape(), heads.k.shape(), heads.v.shape()}, [&](const Turn& turn) {
        return cudnn_attention_backward(
            turn.of(heads), {turn.of(given.grad), turn.of(given.output), turn.of(given.log_total)});
      });
}

}  // namespace lockstep::cuda
