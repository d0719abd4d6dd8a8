#include "ops/recurrent_layer.h"

#include <ATen/ops/gru_native.h>
#include <ATen/ops/lstm_native.h>
#include <ATen/ops/rnn_relu_native.h>
#include <ATen/ops/rnn_tanh_native.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/call_checks.h"
#include "ops/hooks.h"
#include "ops/precision.h"
#include "ops/sweep.h"

namespace lockstep::ops {
namespace {

using at::TensorList;
using torch::autograd::AutogradContext;
using Tensors = std::vector<Tensor>;

Value read_wide(const Tensor& x) { return to_math(tensor::read(x)); }

struct Layer {
  Layer(TensorList tensors, Recurrence kind, at::ScalarType factor_type)
      : kind(kind),
        factor_type(factor_type),
        input(tensors.front()),
        states(tensors.slice(1, is_lstm() ? 2 : 1)),
        parameters(tensors.slice(1 + states.size())),
        steps(input.size(0)),
        batch(input.size(1)) {}

  bool is_lstm() const { return kind == Recurrence::kLstm; }
  Value as_factor(const Value& x) const { return convert(x, tensor::to_dtype(factor_type)); }
  Value rows(const Value& x) const { return reshape(x, Ints{steps * batch, x.dims().back()}); }
  Value product(const Value& left, const Value& right, int64_t left_dim, int64_t right_dim) const {
    const Value a = as_factor(left);
    const Value b = as_factor(right);
    if (const Value special = hooks::matrix_product(a, b, left_dim, right_dim, {}))
      return to_math(special);
    return wide_dot(a, b, 0, left_dim, right_dim, Product::kRecurrence);
  }
  Value bias(size_t index) const {
    return parameters.size() == 4
               ? read_wide(parameters[2 + index])
               : graph::zeros({math_type(tensor::dtype_of(input)), {parameters[0].size(0)}});
  }
  Sweep stepwise() const {
    return {kind, as_factor(tensor::read(parameters[1])), read_wide(states[0]),
            is_lstm() ? read_wide(states[1]) : Value()};
  }

  // Returns the traces of the sweep.
  Values forward() const {
    Value gates = product(rows(tensor::read(input)), tensor::read(parameters[0]), 1, 1);
    gates = gates + broadcast(kind == Recurrence::kGru ? bias(0) : bias(0) + bias(1), gates.dims());
    gates = reshape(gates, Ints{steps, batch, gates.dim(1)});
    const Sweep layer = stepwise();
    if (Values traces = hooks::sweep(layer, gates, bias(1)); !traces.empty()) return traces;
    return sweep(layer, gates, bias(1));
  }

  // Returns a gradient for each tensor, and for biases even if there are none.
  Values backward(const Values& traces, const Values& grads) const {
    const Sweep layer = stepwise();
    Values slopes = hooks::sweep_back(layer, traces, grads);
    if (slopes.empty()) slopes = sweep_back(layer, traces, grads);
    const Value of_input = rows(slopes[0]);
    const Value of_hidden = is_lstm() ? of_input : rows(slopes[2]);
    Values results{reshape(product(of_input, tensor::read(parameters[0]), 1, 0), input.sizes()),
                   slopes[1]};
    if (is_lstm()) results.push_back(slopes[2]);
    results.push_back(product(of_input, rows(tensor::read(input)), 0, 0));
    results.push_back(product(of_hidden, rows(Sweep::earlier(layer.hidden, traces[1])), 0, 0));
    for (const Value& side : {of_input, of_hidden}) results.push_back(sum(side, Ints{0}));
    return results;
  }

  // In differentiable ops, for a gradient of the gradient.
  Tensors decomposed() const {
    const bool has_biases = parameters.size() == 4;
    if (!is_lstm()) {
      return {std::get<0>(decomposition_of(kind)(input, states[0].unsqueeze(0), parameters,
                                                 has_biases, 1, 0, false, false, false))};
    }
    const auto [hiddens, hidden, cell] =
        at::native::lstm(input, {states[0].unsqueeze(0), states[1].unsqueeze(0)}, parameters,
                         has_biases, 1, 0, false, false, false);
    return {hiddens, cell.squeeze(0)};
  }

  Recurrence kind;
  at::ScalarType factor_type;
  const Tensor& input;
  TensorList states;
  TensorList parameters;
  int64_t steps, batch;
};

Tensors decomposed_backward(AutogradContext* context, TensorList tensors, Recurrence kind,
                            const Tensors& grads) {
  const bool keeps_graph = at::GradMode::is_enabled();
  const at::AutoGradMode differentiable(true);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastXLA);
  // Aliases, so that a tensor which is given twice gets each share of its gradient once.
  Tensors aliases;
  Tensors wanted;
  const at::ScalarType type = grads[0].scalar_type();
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor alias = tensors[i].alias();
    if (context->needs_input_grad(i)) wanted.push_back(alias);
    aliases.push_back(alias.to(type));
  }
  const Tensors found = torch::autograd::grad(Layer(aliases, kind, type).decomposed(), wanted,
                                              grads, keeps_graph, keeps_graph);
  Tensors results(tensors.size());
  auto next = found.begin();
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (context->needs_input_grad(i)) results[i] = *next++;
  }
  return results;
}

Tensor holding_like(const Tensor& model, const Value& value) {
  return tensor::holding(convert(value, tensor::dtype_of(model)));
}

Values read_all(TensorList tensors) {
  Values values;
  for (const Tensor& each : tensors) values.push_back(read_wide(each));
  return values;
}

struct RecurrentLayer : torch::autograd::Function<RecurrentLayer> {
  static Tensors forward(AutogradContext* context, TensorList tensors, Recurrence kind,
                         at::ScalarType factor_type) {
    const Layer layer(tensors, kind, factor_type);
    const Values traces = layer.forward();
    Tensors saved = tensors.vec();
    for (const Value& trace : traces) saved.push_back(tensor::holding(trace));
    context->save_for_backward(std::move(saved));
    context->saved_data["kind"] = static_cast<int64_t>(kind);
    context->saved_data["factor_type"] = factor_type;
    Tensors outputs{holding_like(layer.states[0], traces[1])};
    if (layer.is_lstm()) {
      const Value cell = narrow(traces[2], 0, layer.steps - 1, 1);
      outputs.push_back(holding_like(layer.states[1], reshape(cell, layer.states[1].sizes())));
    }
    return outputs;
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    const auto kind = static_cast<Recurrence>(context->saved_data["kind"].toInt());
    const Tensors saved = context->get_saved_variables();
    const TensorList tensors = TensorList(saved).slice(0, saved.size() - 3);
    Tensors results(tensors.size());
    if (at::GradMode::is_enabled() || !std::ranges::all_of(grads, is_plain)) {
      results = decomposed_backward(context, tensors, kind, grads);
    } else {
      const runtime::DeviceScope scope(tensors[0].get_device());
      const Layer layer(tensors, kind, context->saved_data["factor_type"].toScalarType());
      const Values values =
          layer.backward(read_all(TensorList(saved).slice(tensors.size())), read_all(grads));
      for (size_t i = 0; i < tensors.size(); ++i) {
        if (context->needs_input_grad(i)) results[i] = holding_like(tensors[i], values[i]);
      }
    }
    results.resize(tensors.size() + 2);  // For the arguments that are no tensors.
    return results;
  }
};

}  // namespace

OneStateStack decomposition_of(Recurrence kind) {
  if (kind == Recurrence::kTanh) return at::native::rnn_tanh;
  if (kind == Recurrence::kRelu) return at::native::rnn_relu;
  return at::native::gru;
}

Tensors recurrent_layer(TensorList tensors, Recurrence kind, at::ScalarType factor_type) {
  return RecurrentLayer::apply(tensors, kind, factor_type);
}

}  // namespace lockstep::ops
