// `nn.LSTM`, `nn.GRU` and `nn.RNN`, as a loop or a kernel for each layer and direction. What those
// do not take is left to PyTorch's decomposition, whose program grows with the sequence.

#include <ATen/autocast_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/gru_native.h>
#include <ATen/ops/lstm_native.h>
#include <ATen/ops/rnn_tanh_native.h>
#include <ATen/ops/stack.h>

#include "ops/call_checks.h"
#include "ops/lowering.h"
#include "ops/packed_sequences.h"
#include "ops/recurrent_layer.h"
#include "runtime/hook.h"

namespace lockstep::ops {
namespace {

using at::TensorList;
using Tensors = std::vector<Tensor>;

// The arguments of one of those ops. An LSTM has two states, and the others one.
struct Stack {
  int64_t directions() const { return bidirectional ? 2 : 1; }
  size_t parameters_each() const { return has_biases ? 4 : 2; }

  at::ScalarType factor_type() const {
    const bool is_cast =
        at::autocast::is_autocast_enabled(at::kXLA) && at::autocast::is_eligible(input, at::kXLA);
    return is_cast ? at::autocast::get_autocast_dtype(at::kXLA) : input.scalar_type();
  }

  bool fits() const {
    if (states.size() != (kind == Recurrence::kLstm ? 2 : 1)) return false;
    // A fake tensor must not start the runtime.
    if (!is_plain(input) || !input.is_floating_point()) return false;
    const at::ScalarType factors = factor_type();
    const bool is_cast = at::autocast::is_autocast_enabled(at::kXLA) && factors != at::kDouble;
    const auto is_suited = [&](const Tensor& x) {
      return is_plain(x) && x.device() == input.device() &&
             (x.dtype() == factors || (is_cast && x.dtype() == at::kFloat));
    };
    if (!is_suited(input) || !std::ranges::all_of(states, is_suited) ||
        !std::ranges::all_of(parameters, is_suited) || (!packing && input.dim() != 3) ||
        states[0].dim() != 3 || parameters.size() != layers * directions() * parameters_each() ||
        states[0].dtype() != states.back().dtype() || !tensor::find_dtype(factors) ||
        (factors == at::kDouble && runtime::avoids_loops())) {
      return false;
    }
    const int64_t width = states[0].size(2);
    const int64_t gates = gate_count(kind) * width;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const bool is_first = i < directions() * parameters_each();
      const std::array<Ints, 4> expected{
          Ints{gates, is_first ? input.size(-1) : directions() * width},
          {gates, width},
          {gates},
          {gates}};
      if (parameters[i].sizes() != expected.at(i % parameters_each())) return false;
    }
    const int64_t batch = packing ? packing->batch() : input.size(batch_first ? 0 : 1);
    return std::ranges::all_of(states, [&](const Tensor& state) {
      return state.sizes() == Ints{layers * directions(), batch, width};
    });
  }

  // These two return the output, and then the last states.
  Tensors run_layer(Tensors tensors, bool is_reversed) const {
    if (packing) return packing->run_layer(std::move(tensors), kind, is_reversed, factor_type());
    if (is_reversed) tensors.front() = tensors.front().flip(0);
    Tensors results = recurrent_layer(tensors, kind, factor_type());
    const Tensor hiddens = std::exchange(results.front(), results.front()[-1]);
    results.insert(results.begin(), is_reversed ? hiddens.flip(0) : hiddens);
    return results;
  }

  Tensors run() const {
    const runtime::DeviceScope scope(input.get_device());
    Tensor sequence = batch_first ? input.transpose(0, 1) : input;
    std::vector<Tensors> last_states(states.size());
    for (int64_t layer = 0; layer < layers; ++layer) {
      if (layer > 0 && train && dropout != 0) sequence = at::dropout(sequence, dropout, true);
      Tensors sides;
      for (int64_t direction = 0; direction < directions(); ++direction) {
        const int64_t index = (layer * directions()) + direction;
        Tensors tensors{sequence};
        for (const Tensor& state : states) tensors.push_back(state[index]);
        for (const Tensor& each : parameters.slice(index * parameters_each(), parameters_each()))
          tensors.push_back(each);
        const Tensors outputs = run_layer(std::move(tensors), direction == 1);
        sides.push_back(outputs.front());
        for (size_t i = 0; i < states.size(); ++i) last_states[i].push_back(outputs[i + 1]);
      }
      sequence = bidirectional ? at::cat(sides, -1) : sides[0];
    }
    Tensors results{batch_first ? sequence.transpose(0, 1) : sequence};
    for (const Tensors& each : last_states) results.push_back(at::stack(each));
    // Under autocast a plain layer's results are those of products, as in eager.
    if (has_one_gate(kind)) {
      for (Tensor& each : results) each = each.to(factor_type());
    }
    return results;
  }

  Recurrence kind;
  const Tensor& input;
  TensorList states;
  TensorList parameters;
  bool has_biases;
  int64_t layers;
  double dropout;
  bool train, bidirectional, batch_first;
  std::optional<Packing> packing;
};

std::tuple<Tensor, Tensor, Tensor> lstm(const Tensor& input, TensorList states,
                                        TensorList parameters, bool has_biases, int64_t layers,
                                        double dropout, bool train, bool bidirectional,
                                        bool batch_first) {
  const Stack stack{Recurrence::kLstm, input, states,        parameters, has_biases, layers,
                    dropout,           train, bidirectional, batch_first};
  if (stack.fits()) {
    const Tensors results = stack.run();
    return {results[0], results[1], results[2]};
  }
  return at::native::lstm(input, states, parameters, has_biases, layers, dropout, train,
                          bidirectional, batch_first);
}

template <Recurrence kKind>
std::tuple<Tensor, Tensor> of_one_state(const Tensor& input, const Tensor& state,
                                        TensorList parameters, bool has_biases, int64_t layers,
                                        double dropout, bool train, bool bidirectional,
                                        bool batch_first) {
  const Stack stack{kKind,  input,   state, parameters,    has_biases,
                    layers, dropout, train, bidirectional, batch_first};
  if (stack.fits()) {
    const Tensors results = stack.run();
    return {results[0], results[1]};
  }
  return decomposition_of(kKind)(input, state, parameters, has_biases, layers, dropout, train,
                                 bidirectional, batch_first);
}

// Nothing, unless the stack takes these arguments.
Tensors run_packed(Recurrence kind, const Tensor& data, const Tensor& batch_sizes,
                   TensorList states, TensorList parameters, bool has_biases, int64_t layers,
                   double dropout, bool train, bool bidirectional) {
  Stack stack{kind,   data,    states, parameters,    has_biases,
              layers, dropout, train,  bidirectional, false};
  if (is_plain(data)) stack.packing = Packing::of(data, batch_sizes);
  return stack.packing && stack.fits() ? stack.run() : Tensors();
}

std::tuple<Tensor, Tensor, Tensor> packed_lstm(const Tensor& data, const Tensor& batch_sizes,
                                               TensorList states, TensorList parameters,
                                               bool has_biases, int64_t layers, double dropout,
                                               bool train, bool bidirectional) {
  const Tensors results = run_packed(Recurrence::kLstm, data, batch_sizes, states, parameters,
                                     has_biases, layers, dropout, train, bidirectional);
  if (!results.empty()) return {results[0], results[1], results[2]};
  return at::native::lstm(data, batch_sizes, states, parameters, has_biases, layers, dropout, train,
                          bidirectional);
}

using PackedStack = std::tuple<Tensor, Tensor>(const Tensor&, const Tensor&, const Tensor&,
                                               TensorList, bool, int64_t, double, bool, bool);

template <Recurrence kKind, PackedStack* kDecomposition>
std::tuple<Tensor, Tensor> packed_of_one_state(const Tensor& data, const Tensor& batch_sizes,
                                               const Tensor& state, TensorList parameters,
                                               bool has_biases, int64_t layers, double dropout,
                                               bool train, bool bidirectional) {
  const Tensors results = run_packed(kKind, data, batch_sizes, state, parameters, has_biases,
                                     layers, dropout, train, bidirectional);
  if (!results.empty()) return {results[0], results[1]};
  return kDecomposition(data, batch_sizes, state, parameters, has_biases, layers, dropout, train,
                        bidirectional);
}

void register_all(torch::Library& library) {
  using enum Recurrence;
  library.impl("lstm.input", TORCH_FN(lstm));
  library.impl("gru.input", of_one_state<kGru>);
  library.impl("rnn_tanh.input", of_one_state<kTanh>);
  library.impl("rnn_relu.input", of_one_state<kRelu>);
  library.impl("lstm.data", TORCH_FN(packed_lstm));
  library.impl("gru.data", packed_of_one_state<kGru, at::native::gru>);
  // Not with ReLU, whose state could overflow in the padding and make gradients NaN.
  library.impl("rnn_tanh.data", packed_of_one_state<kTanh, at::native::rnn_tanh>);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) { register_all(m); }
TORCH_LIBRARY_IMPL(aten, AutogradXLA, m) { register_all(m); }

}  // namespace lockstep::ops
