// Ops that overwrite a tensor with a constant or a range. ATen's factories are built from them.

#include <ATen/native/RangeUtils.h>

#include "ops/lowering.h"

namespace lockstep::ops {
namespace {

Value fill(const Tensor& self, const Scalar& number) {
  return broadcast(tensor::checked_scalar(number, tensor::dtype_of(self)), self.sizes());
}

Value fill_from(const Tensor& self, const Value& number) {
  require(number.rank() == 0);
  return broadcast(convert(number, tensor::dtype_of(self)), self.sizes());
}

Value zero(const Tensor& self) { return zeros(tensor::shape_of(self)); }

Value arange(Outputs& out, const Scalar& start, const Scalar& end, const Scalar& step) {
  const DType dtype = out.dtype();
  require(is_float(dtype) || is_integer(dtype));
  const int64_t count = dtype == DType::kI64
                            ? at::native::compute_arange_size<int64_t>(start, end, step)
                            : at::native::compute_arange_size<double>(start, end, step);
  if (out[0].numel() == count) out.declare(0, out[0].sizes(), {}, out[0].scalar_type());
  // Eager accumulates in the widest type of the kind.
  const DType wide = is_float(dtype) ? DType::kF64 : DType::kI64;
  return convert(
      tensor::scalar(start, wide) + graph::iota({wide, {count}}, 0) * tensor::scalar(step, wide),
      dtype);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  lower(m, "fill_.Scalar", fill);
  lower(m, "fill_.Tensor", fill_from);
  lower(m, "zero_", zero);
  lower(m, "arange.start_out", arange);
}

}  // namespace lockstep::ops
