// One layer and direction of an LSTM or a GRU, with its gradient.
#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::ops {

// The tensors are the input, the first states, two weights and perhaps two biases, all checked. An
// LSTM has two states, and a GRU one. Products take their factors as `factor_type`. Returns every
// step's hidden state and, for an LSTM, the last cell.
std::vector<at::Tensor> recurrent_layer(at::TensorList tensors, bool is_lstm,
                                        at::ScalarType factor_type);

}  // namespace lockstep::ops
