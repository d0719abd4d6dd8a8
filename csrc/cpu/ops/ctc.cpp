// The recurrence of `ctc_loss`, which CPU programs hand to ATen.
//
// The size of ATen's second result depends on the targets' lengths, which a program cannot know. So
// the gradient of each sample's loss is computed at once, and is saved in its place.

#include <ATen/ops/_ctc_loss.h>
#include <ATen/ops/_ctc_loss_backward.h>
#include <ATen/ops/ones_like.h>

#include "cpu/ops/aten_lowering.h"

namespace lockstep::cpu {
namespace {

std::tuple<Tensor, Tensor> loss_and_gradient(const Tensor& scores, const Tensor& targets,
                                             const Tensor& frames, const Tensor& letters,
                                             int64_t blank, bool zero_infinity) {
  // Lengths that failed their check are zeros, which do not add up to the targets.
  const Tensor used =
      targets.dim() == 1 ? targets.slice(0, 0, letters.sum().item<int64_t>()) : targets;
  const auto [losses, alphas] = at::_ctc_loss(scores, used, frames, letters, blank, zero_infinity);
  return {losses, at::_ctc_loss_backward(at::ones_like(losses), scores, used, frames, letters,
                                         losses, alphas, blank, zero_infinity)};
}

// Both ops must decline, or neither. `given` starts with the scores.
void require_lowerable(Arguments given, int64_t blank) {
  const Tensor& scores = given[0].toTensor();
  require(scores.dim() == 3 && scores.numel() > 0 && blank >= 0 && blank < scores.size(2) &&
              (scores.scalar_type() == at::kFloat || scores.scalar_type() == at::kDouble),
          kShapesOrDTypes);
  for (const c10::IValue& integers : given.subspan(1, 3)) {
    const Tensor& x = integers.toTensor();
    require(x.is_xla() && x.numel() > 0 && x.scalar_type() == at::kLong, kShapesOrDTypes);
  }
}

bool ctc_loss(Arguments arguments, Outputs& out) {
  require_lowerable(arguments, arguments[4].toInt());
  const Tensor& scores = arguments[0].toTensor();
  out.declare(0, {scores.size(1)}, {}, scores.scalar_type());
  out.declare(1, scores.sizes(), {}, scores.scalar_type());
  call_aten({"lockstep::_ctc_loss_and_gradient", ""}, arguments, out);
  return true;
}

bool ctc_loss_backward(Arguments arguments, Outputs& out) {
  require_lowerable(arguments.subspan(1), arguments[7].toInt());
  const Value grad = tensor::read(arguments[0].toTensor());
  const Value gradient = tensor::read(arguments[6].toTensor());
  out.put(0, gradient * broadcast_in_dims(grad, gradient.dims(), Ints{1}));
  return true;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, m) {
  m.def("_ctc_loss_and_gradient", torch::dispatch(c10::DispatchKey::CPU, loss_and_gradient));
}

void specialise_ctc(KernelPlatform& platform) {
  platform.specialise(hooks::ctc_loss, ctc_loss);
  platform.specialise(hooks::ctc_loss_backward, ctc_loss_backward);
}

}  // namespace lockstep::cpu
