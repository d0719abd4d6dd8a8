// Pooling and grid sampling, which programs hand to ATen.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/adaptive_max_pool2d_backward_meta.h>
#include <ATen/ops/adaptive_max_pool2d_meta.h>
#include <ATen/ops/adaptive_max_pool3d_backward_meta.h>
#include <ATen/ops/adaptive_max_pool3d_meta.h>
#include <ATen/ops/avg_pool2d_backward_meta.h>
#include <ATen/ops/avg_pool2d_meta.h>
#include <ATen/ops/avg_pool3d_backward_meta.h>
#include <ATen/ops/avg_pool3d_meta.h>
#include <ATen/ops/max_pool2d_with_indices_backward_meta.h>
#include <ATen/ops/max_pool2d_with_indices_meta.h>

#include "ops/host_calls.h"

namespace lockstep::ops {
namespace {

// For the kernels that have no channels-last form.
constexpr Formats kRowMajor{.images = kernels::Layout::kRowMajor};

template <class Meta>
void pooling(torch::Library& library, const char* name, const char* out_overload,
             Formats formats = {}) {
  const c10::OperatorName op{std::string("aten::") + name, out_overload};
  register_forms(library, name, [op, formats](Arguments arguments, Outputs& out) {
    const detail::Checked<Meta> checked(arguments, out);
    require_one_float_dtype({&arguments[0].toTensor()});
    call_aten(op, arguments, out, formats);
  });
}

// For an op with no meta class. PyTorch's shape function for tracing stands in for one.
void shaped_by_meta(torch::Library& library, const char* name, Formats formats) {
  const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow((std::string("aten::") + name).c_str(), "");
  register_forms(library, name, [op, formats](Arguments arguments, Outputs& out) {
    const Tensor& first = arguments[0].toTensor();
    require_one_float_dtype({&first});
    torch::jit::Stack stack(arguments.begin(), arguments.end());
    for (c10::IValue& argument : stack) {
      if (!argument.isTensor()) continue;
      const Tensor& x = argument.toTensor();
      require(!x.is_floating_point() || x.dtype() == first.dtype());
      argument = Tensor(at::detail::empty_strided_meta(x.sizes(), x.strides(), x.scalar_type()));
    }
    try {
      op.callBoxed(stack);
    } catch (const std::exception&) {
      require(false);
    }
    for (size_t i = 0; i < stack.size(); ++i) {
      const Tensor& result = detail::tensor_or_undefined(stack[i]);
      if (result.defined()) out.declare_like(i, result, at::MemoryFormat::Preserve);
    }
    call_aten(op.operator_name(), arguments, out, formats);
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  using namespace at::meta;
  pooling<structured_max_pool2d_with_indices>(m, "max_pool2d_with_indices", "out");
  pooling<structured_max_pool2d_with_indices_backward>(m, "max_pool2d_with_indices_backward",
                                                       "grad_input");
  pooling<structured_avg_pool2d>(m, "avg_pool2d", "out");
  pooling<structured_avg_pool2d_backward>(m, "avg_pool2d_backward", "grad_input");
  pooling<structured_adaptive_max_pool2d>(m, "adaptive_max_pool2d", "out");
  pooling<structured_adaptive_max_pool2d_backward>(m, "adaptive_max_pool2d_backward", "grad_input");
  pooling<structured_avg_pool3d>(m, "avg_pool3d", "out", kRowMajor);
  pooling<structured_avg_pool3d_backward>(m, "avg_pool3d_backward", "grad_input", kRowMajor);
  pooling<structured_adaptive_max_pool3d>(m, "adaptive_max_pool3d", "out", kRowMajor);
  pooling<structured_adaptive_max_pool3d_backward>(m, "adaptive_max_pool3d_backward", "grad_input",
                                                   kRowMajor);
  for (const char* name : {"_adaptive_avg_pool2d", "_adaptive_avg_pool2d_backward"})
    shaped_by_meta(m, name, {});
  for (const char* name :
       {"_adaptive_avg_pool3d", "_adaptive_avg_pool3d_backward", "max_pool3d_with_indices",
        "max_pool3d_with_indices_backward", "fractional_max_pool2d",
        "fractional_max_pool2d_backward", "fractional_max_pool3d", "grid_sampler_2d",
        "grid_sampler_2d_backward", "grid_sampler_3d", "grid_sampler_3d_backward"}) {
    shaped_by_meta(m, name, kRowMajor);
  }
}

}  // namespace lockstep::ops
