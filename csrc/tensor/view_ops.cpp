// View ops only change a tensor's sizes, strides and offset, so ATen's own kernels serve. What
// needs care is their gradient.
//
// Core believes that XLA has no strides, so it remembers each view as a chain of ops to replay on
// the base. The chain goes stale when `t_()` or the like changes the view or its base, and the
// gradient is then silently wrong. Dropping the chain makes autograd use strides, as on the CPU.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/library.h>

namespace lockstep::tensor {
namespace {

using at::Tensor;
using torch::autograd::ViewFunc;
using torch::autograd::ViewInfo;

class Restride final : public ViewFunc {
 public:
  explicit Restride(const Tensor& view)
      : sizes_(view.sizes()), strides_(view.strides()), offset_(view.storage_offset()) {}

  Tensor operator()(const Tensor& base) const override {
    return base.as_strided(sizes_, strides_, offset_);
  }

  std::unique_ptr<ViewFunc> clone_and_set(
      std::optional<std::vector<c10::SymInt>> /*symints*/,
      std::optional<std::vector<Tensor>> /*tensors*/) const override {
    return std::make_unique<Restride>(*this);
  }

 private:
  at::DimVector sizes_;
  at::DimVector strides_;
  int64_t offset_;
};

template <class Visit>
void for_each_view_info(const Tensor& view, Visit visit) {
  const auto* meta = torch::autograd::impl::get_view_autograd_meta(view);
  if (meta == nullptr) return;
  // Autograd has no setter. The objects themselves are not const.
  if (meta->has_bw_view()) visit(const_cast<ViewInfo&>(meta->get_backward_view()));
  if (meta->has_fw_view()) visit(const_cast<ViewInfo&>(meta->get_forward_view()));
}

void drop_replay(const Tensor& view) {
  for_each_view_info(view, [&](ViewInfo& info) {
    // Strides cannot express a change of dtype or sign, so the CPU replays those too.
    if (view.dtype() == info.base_.dtype() && view.is_conj() == info.base_.is_conj() &&
        view.is_neg() == info.base_.is_neg()) {
      info.view_fn_ = nullptr;
      info.rev_view_fn_ = nullptr;
    }
  });
}

// A view that must be replayed extends its parent's chain, so the parent needs one for a moment.
void lend_replay(const Tensor& view) {
  for_each_view_info(view, [&](ViewInfo& info) {
    if (info.has_view_fn()) return;
    info.view_fn_ = std::make_unique<Restride>(view);
    info.rev_view_fn_ = [restride = Restride(info.base_)](const Tensor& x) { return restride(x); };
  });
}

void record_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Tensor parent = (*stack)[stack->size() - op.schema().arguments().size()].toTensor();
  // torch.compile asks for replay while it traces, and its tensors may have no plain sizes.
  if (c10::AutogradState::get_tls_state().get_view_replay_enabled() ||
      parent.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
    op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
    return;
  }
  lend_replay(parent);
  op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  drop_replay(parent);
  if (stack->back().isTensor()) {
    drop_replay(stack->back().toTensor());
  } else {
    for (const c10::IValue& part : stack->back().toListRef()) drop_replay(part.toTensor());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  library.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  library.impl("as_strided_", TORCH_FN(at::native::as_strided__symint));
  library.impl("view", TORCH_FN(at::native::view));
  library.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  library.impl("unfold", TORCH_FN(at::native::unfold));
  library.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  library.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
}

// Every other view op is composed of these. A test checks the list against the dispatcher's.
TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) {
  for (const char* name : {"_conj",         "_neg_view",       "_reshape_alias", "alias",
                           "as_strided",    "diagonal",        "expand",         "permute",
                           "select.int",    "slice.Tensor",    "split.Tensor",   "split_with_sizes",
                           "squeeze",       "squeeze.dim",     "squeeze.dims",   "t",
                           "transpose.int", "unbind.int",      "unfold",         "unsqueeze",
                           "view",          "view_as_complex", "view_as_real"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&record_view>());
  }
}

}  // namespace lockstep::tensor
