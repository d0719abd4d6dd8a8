// The steps of a recurrent layer as one call. It computes in float32, and so does not round the
// hidden state to a 16-bit weight's dtype.

#include "cpu/ops/registry.h"
#include "ops/sweep.h"

namespace lockstep::cpu {
namespace {

Ints parameters_of(const Sweep& layer) {
  return encoding::encode(kernels::RnnParameters{layer.kind == Recurrence::kRelu});
}

Values sweep_by_kernel(const Sweep& layer, const Value& gates, const Value& hidden_bias) {
  if (!suits_kernels(layer.weight)) return {};
  const Value weight = transpose(to_math(layer.weight), Ints{1, 0});
  if (has_one_gate(layer.kind)) {
    return Values(3, custom_call(kernels::kRnn, {gates, weight, layer.hidden},
                                 std::array{gates.shape()}, parameters_of(layer), 1)
                         .front());
  }
  const graph::Shape sequence(DType::kF32, {gates.dim(0), gates.dim(1), layer.hidden.dim(1)});
  return custom_call(layer.is_lstm() ? kernels::kLstm : kernels::kGru,
                     {gates, weight, layer.hidden, layer.is_lstm() ? layer.cell : hidden_bias},
                     std::array{gates.shape(), sequence, sequence}, {}, 1);
}

Values sweep_back_by_kernel(const Sweep& layer, const Values& traces, const Values& grads) {
  if (!suits_kernels(layer.weight)) return {};
  const graph::Shape gates = traces[0].shape();
  const graph::Shape state = layer.hidden.shape();
  if (has_one_gate(layer.kind)) {
    const Values found =
        custom_call(kernels::kRnnBackward, {grads[0], to_math(layer.weight), traces[1]},
                    std::array{gates, state}, parameters_of(layer));
    return {found[0], found[1], found[0]};
  }
  Values operands{grads[0], to_math(layer.weight), traces[0], traces[2],
                  layer.is_lstm() ? layer.cell : Sweep::earlier(layer.hidden, traces[1])};
  if (layer.is_lstm()) operands.push_back(grads[1]);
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
