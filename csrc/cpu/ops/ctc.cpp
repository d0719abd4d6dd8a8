// What CPU programs call for `ctc_loss`; see torch_xla/_rules/ctc.py.

#include <ATen/ops/_ctc_loss.h>
#include <ATen/ops/_ctc_loss_backward.h>
#include <ATen/ops/ones_like.h>
#include <torch/library.h>

namespace lockstep::cpu {
namespace {

using at::Tensor;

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

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, m) {
  m.def("_ctc_loss_and_gradient", torch::dispatch(c10::DispatchKey::CPU, loss_and_gradient));
}

}  // namespace lockstep::cpu
