// Pooling.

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

#include "ops/hooks.h"
#include "ops/windows.h"

namespace lockstep::ops {
namespace {

struct Pool {
  void run(const c10::OperatorName& op, Arguments arguments, Outputs& out) const {
    if (!hooks::pooling(op, arguments, out, rank)) plain(arguments, out, rank);
  }

  bool takes(const Tensor& x) const { return takes_int64 && x.scalar_type() == at::kLong; }

  void (*plain)(Arguments, Outputs&, int64_t rank);
  int64_t rank;
  bool takes_int64 = false;
};

template <class Meta>
void pooling(torch::Library& library, const std::string& name, Pool pool) {
  const c10::OperatorName op{"aten::" + name, name.ends_with("backward") ? "grad_input" : "out"};
  register_forms(library, name.c_str(), [op, pool](Arguments arguments, Outputs& out) {
    const detail::Checked<Meta> checked(arguments, out);
    if (!pool.takes(arguments[0].toTensor())) require_one_float_dtype({&arguments[0].toTensor()});
    pool.run(op, arguments, out);
  });
}

// For an op with no meta class. PyTorch's shape function for tracing stands in for one.
void shaped_by_meta(torch::Library& library, const char* name, Pool pool) {
  const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow((std::string("aten::") + name).c_str(), "");
  register_forms(library, name, [op, pool](Arguments arguments, Outputs& out) {
    const Tensor& first = arguments[0].toTensor();
    if (!pool.takes(first)) require_one_float_dtype({&first});
    torch::jit::Stack stack(arguments.begin(), arguments.end());
    for (c10::IValue& argument : stack) {
      if (!argument.isTensor()) continue;
      const Tensor& x = argument.toTensor();
      require(!x.is_floating_point() || x.dtype() == first.dtype(), kMixedDTypes);
      argument = Tensor(at::detail::empty_strided_meta(x.sizes(), x.strides(), x.scalar_type()));
    }
    try {
      op.callBoxed(stack);
    } catch (const std::exception&) {
      require(false, "arguments that its shape function refuses");
    }
    for (size_t i = 0; i < stack.size(); ++i) {
      const Tensor& result = detail::tensor_or_undefined(stack[i]);
      if (result.defined()) out.declare_like(i, result, at::MemoryFormat::Preserve);
    }
    pool.run(op.operator_name(), arguments, out);
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  using namespace at::meta;
  using namespace windows;
  pooling<structured_max_pool2d_with_indices>(m, "max_pool2d_with_indices", {max_pool, 2, true});
  pooling<structured_max_pool2d_with_indices_backward>(m, "max_pool2d_with_indices_backward",
                                                       {max_pool_backward, 2});
  pooling<structured_adaptive_max_pool2d>(m, "adaptive_max_pool2d", {adaptive_max_pool, 2});
  pooling<structured_adaptive_max_pool2d_backward>(m, "adaptive_max_pool2d_backward",
                                                   {max_pool_backward, 2});
  pooling<structured_adaptive_max_pool3d>(m, "adaptive_max_pool3d", {adaptive_max_pool, 3});
  pooling<structured_adaptive_max_pool3d_backward>(m, "adaptive_max_pool3d_backward",
                                                   {max_pool_backward, 3});
  pooling<structured_avg_pool2d>(m, "avg_pool2d", {average_pool, 2, true});
  pooling<structured_avg_pool2d_backward>(m, "avg_pool2d_backward", {average_pool_backward, 2});
  pooling<structured_avg_pool3d>(m, "avg_pool3d", {average_pool, 3, true});
  pooling<structured_avg_pool3d_backward>(m, "avg_pool3d_backward", {average_pool_backward, 3});
  shaped_by_meta(m, "max_pool3d_with_indices", {max_pool, 3, true});
  shaped_by_meta(m, "max_pool3d_with_indices_backward", {max_pool_backward, 3});
  shaped_by_meta(m, "_adaptive_avg_pool2d", {adaptive_average_pool, 2});
  shaped_by_meta(m, "_adaptive_avg_pool2d_backward", {adaptive_average_pool_backward, 2});
  shaped_by_meta(m, "_adaptive_avg_pool3d", {adaptive_average_pool, 3});
  shaped_by_meta(m, "_adaptive_avg_pool3d_backward", {adaptive_average_pool_backward, 3});
}

}  // namespace lockstep::ops
