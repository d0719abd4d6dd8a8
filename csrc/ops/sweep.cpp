#include "ops/sweep.h"

#include "graph/loop.h"
#include "ops/precision.h"

namespace lockstep::ops {
namespace {

using graph::Ints;
using graph::Value;
using graph::Values;

Value at_step(const Value& sequence, const Value& step) {
  return reshape(block_of(sequence, 0, step, 1), graph::IntSpan(sequence.dims()).subspan(1));
}

Value as_step(const Value& x) { return reshape(x, graph::joined(Ints{1}, x.dims())); }

Value with_step(const Value& sequence, const Value& step, const Value& x) {
  return with_block(sequence, 0, step, as_step(x));
}

template <size_t count>
std::array<Value, count> split(const Value& gates) {
  const int64_t width = gates.dim(1) / static_cast<int64_t>(count);
  std::array<Value, count> parts;
  for (int64_t start = 0; Value& part : parts)
    part = narrow(gates, 1, std::exchange(start, start + width), width);
  return parts;
}

Value by_weight(const Sweep& layer, const Value& x, int64_t weight_dim) {
  return wide_dot(convert(x, layer.weight.dtype()), layer.weight, 0, 1, weight_dim,
                  Product::kRecurrence);
}

// These two return a step of each trace.
Values lstm_step(const Value& gates, const Value& cell) {
  const auto [to_admit, to_keep, candidate, to_show] = split<4>(gates);
  const Values active{sigmoid(to_admit), sigmoid(to_keep), tanh(candidate), sigmoid(to_show)};
  const Value next = (active[1] * cell) + (active[0] * active[2]);
  return {concatenate(active, 1), active[3] * tanh(next), next};
}

Values gru_step(const Value& of_input, const Value& of_hidden, const Value& hidden) {
  const std::array x = split<3>(of_input);
  const std::array h = split<3>(of_hidden);
  const Value reset = sigmoid(x[0] + h[0]);
  const Value keep = sigmoid(x[1] + h[1]);
  const Value candidate = tanh(x[2] + (reset * h[2]));
  return {graph::concatenate({reset, keep, candidate}, 1),
          ((hidden - candidate) * keep) + candidate, h[2]};
}

Value through_sigmoid(const Value& grad, const Value& y) { return grad * y * (1 - y); }
Value through_tanh(const Value& grad, const Value& y) { return grad * (1 - square(y)); }

Values sweep_plainly(const Sweep& layer, const Value& gates) {
  const auto take_step = [&](const Value& step, const Values& last) {
    const Value sum = at_step(gates, step) + by_weight(layer, last[1], 1);
    const Value hidden = layer.kind == Recurrence::kTanh ? tanh(sum) : select(sum < 0, 0, sum);
    return Values{with_step(last[0], step, hidden), hidden};
  };
  return Values(3,
                graph::loop(gates.dim(0), {zeros(gates.shape()), layer.hidden}, take_step).front());
}

Values sweep_back_plainly(const Sweep& layer, const Value& hiddens, const Value& grads) {
  const int64_t steps = hiddens.dim(0);
  const auto take_step = [&](const Value& pass, const Values& later) {
    const Value step = integer_constant(pass.dtype(), steps - 1) - pass;
    const Value grad = at_step(grads, step) + later[1];
    const Value hidden = at_step(hiddens, step);
    const Value slope =
        layer.kind == Recurrence::kTanh ? through_tanh(grad, hidden) : select(hidden <= 0, 0, grad);
    return Values{with_step(later[0], step, slope), by_weight(layer, slope, 0)};
  };
  const Values found =
      graph::loop(steps, {zeros(hiddens.shape()), zeros(layer.hidden.shape())}, take_step);
  return {found[0], found[1], found[0]};
}

}  // namespace

Value Sweep::earlier(const Value& first, const Value& sequence) {
  return graph::concatenate({as_step(first), narrow(sequence, 0, 0, sequence.dim(0) - 1)}, 0);
}

Values sweep(const Sweep& layer, const Value& gates, const Value& hidden_bias) {
  if (has_one_gate(layer.kind)) return sweep_plainly(layer, gates);
  const int64_t steps = gates.dim(0);
  const Value blank =
      graph::zeros({gates.dtype(), graph::joined(Ints{steps}, layer.hidden.dims())});
  Values initial{zeros(gates.shape()), blank, blank, layer.hidden};
  if (layer.is_lstm()) initial.push_back(layer.cell);
  Values traces = loop(steps, initial, [&](const Value& step, const Values& last) {
    const Value of_input = at_step(gates, step);
    const Value of_hidden = by_weight(layer, last[3], 1);
    const Values now =
        layer.is_lstm()
            ? lstm_step(of_input + of_hidden, last[4])
            : gru_step(of_input, of_hidden + broadcast(hidden_bias, of_hidden.dims()), last[3]);
    Values next;
    for (size_t i = 0; i < now.size(); ++i) next.push_back(with_step(last[i], step, now[i]));
    next.push_back(now[1]);
    if (layer.is_lstm()) next.push_back(now[2]);
    return next;
  });
  traces.resize(3);
  return traces;
}

Values sweep_back(const Sweep& layer, const Values& traces, const Values& grads) {
  if (has_one_gate(layer.kind)) return sweep_back_plainly(layer, traces[1], grads[0]);
  const int64_t steps = traces[0].dim(0);
  const Value blank = zeros(traces[0].shape());
  const Value earlier = layer.is_lstm() ? Sweep::earlier(layer.cell, traces[2])
                                        : Sweep::earlier(layer.hidden, traces[1]);
  const Values initial{blank, zeros(layer.hidden.shape()), layer.is_lstm() ? grads[1] : blank};
  return loop(steps, initial, [&](const Value& pass, const Values& later) {
    const Value step = integer_constant(pass.dtype(), steps - 1) - pass;
    const Value grad = at_step(grads[0], step) + later[1];
    const Value before = at_step(earlier, step);
    if (layer.is_lstm()) {
      const auto [admit, keep, candidate, show] = split<4>(at_step(traces[0], step));
      const Value shown = tanh(at_step(traces[2], step));
      const Value of_cell = later[2] + through_tanh(grad * show, shown);
      const Value of_gates = graph::concatenate(
          {through_sigmoid(of_cell * candidate, admit), through_sigmoid(of_cell * before, keep),
           through_tanh(of_cell * admit, candidate), through_sigmoid(grad * shown, show)},
          1);
      return Values{with_step(later[0], step, of_gates), by_weight(layer, of_gates, 0),
                    of_cell * keep};
    }
    const auto [reset, keep, candidate] = split<3>(at_step(traces[0], step));
    const Value of_candidate = through_tanh(grad * (1 - keep), candidate);
    const Value of_reset = through_sigmoid(of_candidate * at_step(traces[2], step), reset);
    const Value of_keep = through_sigmoid(grad * (before - candidate), keep);
    const Value of_hidden = graph::concatenate({of_reset, of_keep, of_candidate * reset}, 1);
    return Values{
        with_step(later[0], step, graph::concatenate({of_reset, of_keep, of_candidate}, 1)),
        (grad * keep) + by_weight(layer, of_hidden, 0), with_step(later[2], step, of_hidden)};
  });
}

}  // namespace lockstep::ops
