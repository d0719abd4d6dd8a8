// The part of a recurrent layer that goes step by step. Sequences are [step, batch, feature], and
// all values but the weight are widened.
#pragma once

#include "graph/node.h"
#include "ops/recurrence.h"

namespace lockstep::ops {

struct Sweep {
  bool is_lstm() const { return kind == Recurrence::kLstm; }
  // What each step started from, given what each ended with.
  static graph::Value earlier(const graph::Value& first, const graph::Value& sequence);

  Recurrence kind;
  // [gates, width]. The hidden state is rounded to its dtype before they are multiplied.
  graph::Value weight;
  // The first states. Only an LSTM has a cell.
  graph::Value hidden, cell;
};

// `gates` is the input's share of them, with its bias, and but for a GRU the hidden state's too.
// Returns three traces: the gates once activated, the hidden states, and an LSTM's cells or the
// hidden state's share of a GRU's last gate. A plain layer's are all its hidden states.
graph::Values sweep(const Sweep& layer, const graph::Value& gates, const graph::Value& hidden_bias);

// `grads` are of the hidden states and of an LSTM's last cell. Returns those of `gates`, of the
// first hidden state, and of an LSTM's first cell or else the hidden state's share of the gates.
graph::Values sweep_back(const Sweep& layer, const graph::Values& traces,
                         const graph::Values& grads);

}  // namespace lockstep::ops
