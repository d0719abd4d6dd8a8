// Ops that overwrite a tensor with a constant or a range. ATen's factories are built from them.

#include <ATen/native/RangeUtils.h>
#include <ATen/ops/zeros.h>

#include "ops/lowering.h"

namespace lockstep::ops {
namespace {

Value fill(const Tensor& self, const Scalar& number) {
  const DType dtype = tensor::dtype_of(self);
  // Eager lets a single 16-bit float overflow, which `where(mask, half, -1e9)` relies on.
  const bool may_overflow =
      self.numel() == 1 && is_float(dtype) && byte_size(dtype) == 2 && !number.isComplex();
  return broadcast((may_overflow ? tensor::scalar : tensor::checked_scalar)(number, dtype),
                   self.sizes());
}

Value fill_from(const Tensor& self, const Value& number) {
  require(number.rank() == 0, kShapes);
  return broadcast(convert(number, tensor::dtype_of(self)), self.sizes());
}

Value zero(const Tensor& self) { return zeros(tensor::shape_of(self)); }

// An `out` that has the right number of elements keeps its shape.
Value as_range(Outputs& out, const Value& numbers) {
  if (out[0].numel() == numbers.size()) out.declare(0, out[0].sizes(), {}, out[0].scalar_type());
  return convert(numbers, out.dtype());
}

Value arange(Outputs& out, const Scalar& start, const Scalar& end, const Scalar& step) {
  const DType dtype = out.dtype();
  require(is_float(dtype) || is_integer(dtype), kDType);
  const int64_t count = dtype == DType::kI64
                            ? at::native::compute_arange_size<int64_t>(start, end, step)
                            : at::native::compute_arange_size<double>(start, end, step);
  // Eager accumulates in the widest type of the kind.
  const DType wide = is_float(dtype) ? DType::kF64 : DType::kI64;
  return as_range(out, tensor::scalar(start, wide) +
                           graph::iota({wide, {count}}, 0) * tensor::scalar(step, wide));
}

// Each half counts from its own end, so that both ends are exact.
Value evenly_spaced(const Scalar& start, const Scalar& end, int64_t count, DType dtype) {
  require(count >= 0 && !start.isComplex() && !end.isComplex() &&
              (is_float(dtype) || is_integer(dtype)),
          kShapesOrDTypes);
  const Value first = convert(tensor::checked_scalar(start, dtype), DType::kF64);
  const Value last = convert(tensor::checked_scalar(end, dtype), DType::kF64);
  if (count == 1) return flatten(first);
  const Value index = graph::iota({DType::kF64, {count}}, 0);
  const Value steps = constant_like(index, static_cast<double>(count - 1));
  const Value step = (last - first) / steps;
  return select(2 * index < steps, first + step * index, last - step * (steps - index));
}

Value linspace(Outputs& out, const Scalar& start, const Scalar& end, int64_t count) {
  return as_range(out, evenly_spaced(start, end, count, out.dtype()));
}

Value logspace(Outputs& out, const Scalar& start, const Scalar& end, int64_t count, double base) {
  // Eager rounds the ends to the result's type, unless there is only one.
  const Value exponents = evenly_spaced(start, end, count, count == 1 ? DType::kF64 : out.dtype());
  return as_range(out, pow(tensor::scalar(base, DType::kF64), exponents));
}

Value eye(Outputs& out, int64_t rows, int64_t columns) {
  require(rows >= 0 && columns >= 0, kShapes);
  const graph::Shape grid(DType::kI64, {rows, columns});
  return convert(iota(grid, 0) == iota(grid, 1), out.dtype());
}

// Forward-mode gradients stand for an absent tangent with this. Zeros cost nothing here anyway.
Tensor efficient_zeros(at::IntArrayRef sizes, optional<at::ScalarType> dtype,
                       optional<at::Layout> layout, optional<at::Device> device,
                       optional<bool> pinned) {
  return at::zeros(sizes, dtype, layout, device, pinned);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  lower(m, "fill_.Scalar", fill);
  lower(m, "fill_.Tensor", fill_from);
  lower(m, "zero_", zero);
  m.impl("_efficientzerotensor", TORCH_FN(efficient_zeros));
  lower(m, "arange.start_out", arange);
  lower(m, "linspace.out", linspace);
  lower(m, "logspace.out", logspace);
  lower(m, "eye.m_out", eye);
  lower(m, "eye.out", [](Outputs& out, int64_t size) { return eye(out, size, size); });
}

}  // namespace lockstep::ops
