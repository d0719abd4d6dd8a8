// `nn.LSTM` and `nn.GRU`. Unless the platform has a kernel, PyTorch's decomposition unrolls the
// sequence, and the program grows with its length.

#include <ATen/ops/gru_native.h>
#include <ATen/ops/lstm_native.h>

#include "ops/call_checks.h"
#include "ops/hooks.h"

namespace lockstep::ops {
namespace {

using at::TensorList;

// A fake tensor must not start the runtime.
std::vector<Tensor> by_platform(const RecurrentStack& stack) {
  return is_plain(stack.input) ? hooks::recurrence(stack) : std::vector<Tensor>();
}

std::tuple<Tensor, Tensor, Tensor> lstm(const Tensor& input, TensorList states,
                                        TensorList parameters, bool has_biases, int64_t layers,
                                        double dropout, bool train, bool bidirectional,
                                        bool batch_first) {
  if (states.size() == 2) {
    const auto results = by_platform({input, states, parameters, has_biases, layers, dropout, train,
                                      bidirectional, batch_first});
    if (!results.empty()) return {results[0], results[1], results[2]};
  }
  return at::native::lstm(input, states, parameters, has_biases, layers, dropout, train,
                          bidirectional, batch_first);
}

std::tuple<Tensor, Tensor> gru(const Tensor& input, const Tensor& state, TensorList parameters,
                               bool has_biases, int64_t layers, double dropout, bool train,
                               bool bidirectional, bool batch_first) {
  const auto results = by_platform(
      {input, state, parameters, has_biases, layers, dropout, train, bidirectional, batch_first});
  if (!results.empty()) return {results[0], results[1]};
  return at::native::gru(input, state, parameters, has_biases, layers, dropout, train,
                         bidirectional, batch_first);
}

void register_both(torch::Library& library) {
  library.impl("lstm.input", TORCH_FN(lstm));
  library.impl("gru.input", TORCH_FN(gru));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) { register_both(m); }
TORCH_LIBRARY_IMPL(aten, AutogradXLA, m) { register_both(m); }

}  // namespace lockstep::ops
