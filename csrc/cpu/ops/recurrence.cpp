// The steps of a layer of `nn.LSTM` or `nn.GRU` as one call. It computes in float32, and so
// does not round the hidden state to a 16-bit weight's dtype.

#include "cpu/ops/registry.h"
#include "ops/sweep.h"

namespace lockstep::cpu {
namespace {

Values sweep_by_kernel(const Sweep& layer, const Value& gates, const Value& hidden_bias) {
  if (!suits_kernels(layer.weight)) return {};
  const graph::Shape sequence(DType::kF32, {gates.dim(0), gates.dim(1), layer.hidden.dim(1)});
  return custom_call(layer.is_lstm() ? kernels::kLstm : kernels::kGru,
                     {gates, transpose(to_math(layer.weight), Ints{1, 0}), layer.hidden,
                      layer.is_lstm() ? layer.cell : hidden_bias},
                     std::array{gates.shape(), sequence, sequence}, {}, 1);
}

Values sweep_back_by_kernel(const Sweep& layer, const Values& traces, const Values& grads) {
  if (!suits_kernels(layer.weight)) return {};
  Values operands{grads[0], to_math(layer.weight), traces[0], traces[2],
                  layer.is_lstm() ? layer.cell : Sweep::earlier(layer.hidden, traces[1])};
  if (layer.is_lstm()) operands.push_back(grads[1]);
  const graph::Shape gates = traces[0].shape();
  const graph::Shape state = layer.hidden.shape();
  return custom_call(layer.is_lstm() ? kernels::kLstmBackward : kernels::kGruBackward,
                     std::move(operands),
                     std::array{gates, state, layer.is_lstm() ? state : gates});
}

}  // namespace

void specialise_recurrence(KernelPlatform& platform) {
  platform.specialise(hooks::sweep, sweep_by_kernel);
  platform.specialise(hooks::sweep_back, sweep_back_by_kernel);
}

}  // namespace lockstep::cpu
