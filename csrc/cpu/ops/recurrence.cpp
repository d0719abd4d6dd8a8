// `nn.LSTM` and `nn.GRU` in float32, with one kernel call for each layer and direction.

#include <ATen/autocast_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/gru_native.h>
#include <ATen/ops/lstm_native.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "cpu/ops/registry.h"
#include "ops/call_checks.h"

namespace lockstep::cpu {
namespace {

using at::TensorList;
using torch::autograd::AutogradContext;
using Tensors = std::vector<Tensor>;

// One layer and direction. Its tensors are the input, the first states, two weights and perhaps two
// biases. An LSTM has two states, and a GRU one.
struct Layer {
  Layer(TensorList tensors, bool is_lstm)
      : is_lstm(is_lstm),
        input(tensors.front()),
        states(tensors.slice(1, is_lstm ? 2 : 1)),
        parameters(tensors.slice(1 + states.size())),
        steps(input.size(0)),
        batch(input.size(1)),
        width(states[0].size(1)) {}

  graph::Shape sequence(int64_t blocks = 1) const {
    return {DType::kF32, {steps, batch, blocks * width}};
  }
  graph::Shape gates() const { return sequence(is_lstm ? 4 : 3); }
  Value rows(const Value& x) const { return reshape(x, Ints{steps * batch, x.dims().back()}); }
  Value bias(size_t index) const {
    return parameters.size() == 4 ? tensor::read(parameters[2 + index])
                                  : graph::zeros({DType::kF32, {gates().dims().back()}});
  }

  // In differentiable ops, for a gradient of the gradient.
  Tensors decomposed() const {
    const bool has_biases = parameters.size() == 4;
    if (!is_lstm) {
      return {std::get<0>(at::native::gru(input, states[0].unsqueeze(0), parameters, has_biases, 1,
                                          0, false, false, false))};
    }
    const auto [hiddens, hidden, cell] =
        at::native::lstm(input, {states[0].unsqueeze(0), states[1].unsqueeze(0)}, parameters,
                         has_biases, 1, 0, false, false, false);
    return {hiddens, cell.squeeze(0)};
  }

  bool is_lstm;
  const Tensor& input;
  TensorList states;
  TensorList parameters;
  int64_t steps, batch, width;
};

Tensors decomposed_backward(AutogradContext* context, TensorList tensors, bool is_lstm,
                            const Tensors& grads) {
  const bool keeps_graph = at::GradMode::is_enabled();
  const at::AutoGradMode differentiable(true);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastXLA);
  // Aliases, so that a tensor which is given twice gets each share of its gradient once.
  Tensors aliases;
  Tensors wanted;
  for (size_t i = 0; i < tensors.size(); ++i) {
    aliases.push_back(tensors[i].alias());
    if (context->needs_input_grad(i)) wanted.push_back(aliases.back());
  }
  const Tensors found = torch::autograd::grad(Layer(aliases, is_lstm).decomposed(), wanted, grads,
                                              keeps_graph, keeps_graph);
  Tensors results(tensors.size());
  auto next = found.begin();
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (context->needs_input_grad(i)) results[i] = *next++;
  }
  return results;
}

// `traces` are the kernel's results.
Values backward_by_kernel(const Layer& layer, TensorList traces, const Tensors& grads) {
  using tensor::read;
  const Value first = read(layer.states[0]);
  const Value earlier = graph::concatenate({reshape(first, Ints{1, layer.batch, layer.width}),
                                            narrow(read(traces[1]), 0, 0, layer.steps - 1)},
                                           0);
  Values operands{read(grads[0]), read(layer.parameters[1]), read(traces[0]), read(traces[2]),
                  layer.is_lstm ? read(layer.states[1]) : earlier};
  if (layer.is_lstm) operands.push_back(read(grads[1]));
  const Values slopes = custom_call(
      layer.is_lstm ? kernels::kLstmBackward : kernels::kGruBackward, std::move(operands),
      std::array{layer.gates(), first.shape(), layer.is_lstm ? first.shape() : layer.gates()});

  const Value of_input = layer.rows(slopes[0]);
  const Value of_hidden = layer.is_lstm ? of_input : layer.rows(slopes[2]);
  Values results{reshape(dot(of_input, read(layer.parameters[0]), 0, 1, 0), layer.input.sizes()),
                 slopes[1]};
  if (layer.is_lstm) results.push_back(slopes[2]);
  results.push_back(dot(of_input, layer.rows(read(layer.input)), 0, 0, 0));
  results.push_back(dot(of_hidden, layer.rows(earlier), 0, 0, 0));
  for (const Value& side : {of_input, of_hidden}) results.push_back(sum(side, Ints{0}));
  return results;
}

// Returns every step's hidden state and, for an LSTM, the last cell.
struct Recurrence : torch::autograd::Function<Recurrence> {
  static Tensors forward(AutogradContext* context, TensorList tensors, bool is_lstm) {
    using tensor::read;
    const Layer layer(tensors, is_lstm);
    Value gates = dot(layer.rows(read(layer.input)), read(layer.parameters[0]), 0, 1, 1);
    gates =
        gates + broadcast(is_lstm ? layer.bias(0) + layer.bias(1) : layer.bias(0), gates.dims());
    const Values traces = custom_call(
        is_lstm ? kernels::kLstm : kernels::kGru,
        {reshape(gates, layer.gates().dims()), transpose(read(layer.parameters[1]), Ints{1, 0}),
         read(layer.states[0]), is_lstm ? read(layer.states[1]) : layer.bias(1)},
        std::array{layer.gates(), layer.sequence(), layer.sequence()}, {}, 1);

    Tensors saved = tensors.vec();
    for (const Value& trace : traces) saved.push_back(tensor::holding(trace));
    context->save_for_backward(std::move(saved));
    Tensors outputs{tensor::holding(traces[1])};
    if (is_lstm) {
      const Value cell = narrow(traces[2], 0, layer.steps - 1, 1);
      outputs.push_back(tensor::holding(reshape(cell, layer.states[1].sizes())));
    }
    return outputs;
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    const bool is_lstm = grads.size() == 2;
    const Tensors saved = context->get_saved_variables();
    const TensorList tensors = TensorList(saved).slice(0, saved.size() - 3);
    Tensors results(tensors.size());
    if (at::GradMode::is_enabled() || !std::ranges::all_of(grads, is_plain)) {
      results = decomposed_backward(context, tensors, is_lstm, grads);
    } else {
      const runtime::DeviceScope scope(tensors[0].get_device());
      const Values values =
          backward_by_kernel({tensors, is_lstm}, TensorList(saved).slice(tensors.size()), grads);
      for (size_t i = 0; i < tensors.size(); ++i) {
        if (context->needs_input_grad(i)) results[i] = tensor::holding(values[i]);
      }
    }
    results.emplace_back();  // For `is_lstm`.
    return results;
  }
};

struct Stack : RecurrentStack {
  int64_t directions() const { return bidirectional ? 2 : 1; }
  size_t parameters_each() const { return has_biases ? 4 : 2; }

  bool suits_kernels() const {
    const auto is_suited = [&](const Tensor& x) {
      return is_plain(x) && x.device() == input.device() && x.scalar_type() == at::kFloat;
    };
    if (!is_suited(input) || !std::ranges::all_of(states, is_suited) ||
        !std::ranges::all_of(parameters, is_suited) || input.dim() != 3 || states[0].dim() != 3 ||
        parameters.size() != layers * directions() * parameters_each() ||
        at::autocast::is_autocast_enabled(at::kXLA)) {
      return false;
    }
    const int64_t width = states[0].size(2);
    const int64_t gates = (states.size() == 2 ? 4 : 3) * width;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const bool is_first = i < directions() * parameters_each();
      const std::array<Ints, 4> expected{
          Ints{gates, is_first ? input.size(2) : directions() * width},
          {gates, width},
          {gates},
          {gates}};
      if (parameters[i].sizes() != expected.at(i % parameters_each())) return false;
    }
    return std::ranges::all_of(states, [&](const Tensor& state) {
      return state.sizes() == Ints{layers * directions(), input.size(batch_first ? 0 : 1), width};
    });
  }

  // Returns the output, and then the last states.
  Tensors run() const {
    const runtime::DeviceScope scope(input.get_device());
    Tensor sequence = batch_first ? input.transpose(0, 1) : input;
    std::vector<Tensors> last_states(states.size());
    for (int64_t layer = 0; layer < layers; ++layer) {
      if (layer > 0 && train && dropout != 0) sequence = at::dropout(sequence, dropout, true);
      Tensors sides;
      for (int64_t direction = 0; direction < directions(); ++direction) {
        const int64_t index = (layer * directions()) + direction;
        Tensors tensors{direction == 0 ? sequence : sequence.flip(0)};
        for (const Tensor& state : states) tensors.push_back(state[index]);
        for (const Tensor& each : parameters.slice(index * parameters_each(), parameters_each()))
          tensors.push_back(each);
        const Tensors outputs = Recurrence::apply(TensorList(tensors), states.size() == 2);
        sides.push_back(direction == 0 ? outputs[0] : outputs[0].flip(0));
        for (size_t i = 0; i < outputs.size(); ++i)
          last_states[i].push_back(i == 0 ? outputs[0][-1] : outputs[i]);
      }
      sequence = bidirectional ? at::cat(sides, 2) : sides[0];
    }
    Tensors results{batch_first ? sequence.transpose(0, 1) : sequence};
    for (const Tensors& each : last_states) results.push_back(at::stack(each));
    return results;
  }
};

Tensors recurrence(const RecurrentStack& given) {
  const Stack stack{given};
  return stack.suits_kernels() ? stack.run() : Tensors();
}

}  // namespace

void specialise_recurrence(KernelPlatform& platform) {
  platform.specialise(hooks::recurrence, recurrence);
}

}  // namespace lockstep::cpu
