// One direction of a recurrent layer, with its gradient.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/recurrence.h"

namespace lockstep::ops {

// PyTorch's own, for any kind but an LSTM.
using OneStateStack = std::tuple<at::Tensor, at::Tensor> (*)(const at::Tensor&, const at::Tensor&,
                                                             at::TensorList, bool, int64_t, double,
                                                             bool, bool, bool);
OneStateStack decomposition_of(Recurrence kind);

// The tensors are the input, the first states, two weights and perhaps two biases, all checked. An
// LSTM has two states, and the others one. Products take their factors as `factor_type`. Returns
// every step's hidden state and, for an LSTM, the last cell.
std::vector<at::Tensor> recurrent_layer(at::TensorList tensors, Recurrence kind,
                                        at::ScalarType factor_type);

}  // namespace lockstep::ops
