// Fourier transforms, and the ops that make complex numbers and take them apart.

#include <ATen/ExpandUtils.h>

#include <cmath>
#include <numbers>

#include "ops/hooks.h"
#include "tensor/allocation.h"

namespace lockstep::ops {
namespace {

bool is_complex_part(DType dtype) { return dtype == DType::kF32 || dtype == DType::kF64; }

// `scaling` is 0 for none, 1 for the root of the length and 2 for the length.
Value transform(Value x, at::IntArrayRef dims, int64_t scaling, bool forward) {
  const auto length = static_cast<double>(graph::product(graph::pick(x.dims(), dims)));
  require(is_complex(x.dtype()) && length > 0, kShapesOrDTypes);
  if (x.size() == 0) return x;
  if (!forward) x = conj(x);
  for (const int64_t dim : dims) {
    const Ints order = graph::joined(graph::other_dims(x.rank(), Ints{dim}), Ints{dim});
    x = transpose(fft(transpose(x, order)), graph::inverse_permutation(order));
  }
  const double scale = std::pow(length, -0.5 * static_cast<double>(scaling));
  return complex(real(x) * scale, imag(x) * (forward ? scale : -scale));
}

// All dims at once, and real numbers as such.
template <class Option>
Value by_platform(const char* op, const Value& x, at::IntArrayRef dims, int64_t scaling,
                  Option option, graph::Shape result) {
  if (dims.empty()) return {};
  const Values found = hooks::in_fewer_passes(
      {op, ""}, x, std::array<c10::IValue, 3>{dims, scaling, option}, {&result, 1});
  return found.empty() ? Value() : found.front();
}

Value between_complex(const Value& x, at::IntArrayRef dims, int64_t scaling, bool forward) {
  require(is_complex(x.dtype()), kDType);
  const Value special = by_platform("aten::_fft_c2c", x, dims, scaling, forward, x.shape());
  return special ? special : transform(x, dims, scaling, forward);
}

Value from_real(const Value& x, at::IntArrayRef dims, int64_t scaling, bool one_sided) {
  require(is_complex_part(x.dtype()) && !dims.empty(), kShapesOrDTypes);
  const Value pairs = complex(x, constant_like(x, 0));
  Ints sizes = x.dims();
  if (one_sided) sizes[dims.back()] = (sizes[dims.back()] / 2) + 1;
  if (Value special =
          by_platform("aten::_fft_r2c", x, dims, scaling, one_sided, {pairs.dtype(), sizes}))
    return special;
  return slice(transform(pairs, dims, scaling, true), Ints(x.rank()), sizes);
}

// Each frequency that stands for its mirror image too counts twice, and the result is real.
Value to_real(const Value& half, at::IntArrayRef dims, int64_t scaling, int64_t length) {
  require(
      is_complex(half.dtype()) && !dims.empty() && length > 0 && half.dim(dims.back()) > length / 2,
      kShapesOrDTypes);
  const int64_t dim = dims.back();
  const Value x = narrow(half, dim, 0, (length / 2) + 1);
  Ints sizes = x.dims();
  sizes[dim] = length;
  if (Value special =
          by_platform("aten::_fft_c2r", x, dims, scaling, length, {real_type(x.dtype()), sizes}))
    return special;
  const Value frequency = iota(x.shape().with(DType::kI64), dim);
  const Value is_own_mirror = (frequency == 0) | (2 * frequency == static_cast<double>(length));
  Ints missing(x.rank());
  missing[dim] = length - x.dim(dim);
  return real(
      transform(pad(select(is_own_mirror, x, x + x), constant_like(x, 0), Ints(x.rank()), missing),
                dims, scaling, false));
}

Value from_parts(const Value& a, const Value& b) {
  require(is_complex_part(a.dtype()) && a.dtype() == b.dtype() &&
              at::are_expandable(a.dims(), b.dims()),
          kShapesOrDTypes);
  const Ints dims = at::infer_size(a.dims(), b.dims());
  return complex(broadcast(a, dims), broadcast(b, dims));
}

Value polar(const Value& radius, const Value& angle) {
  const Value pairs = from_parts(radius, angle);
  return complex(real(pairs) * cos(imag(pairs)), real(pairs) * sin(imag(pairs)));
}

Value angle(const Value& x) {
  if (is_complex(x.dtype()))
    return graph::elementwise(graph::Primitive::kAtan2, {imag(x), real(x)});
  if (!is_float(x.dtype()))
    return angle(convert(x, tensor::to_dtype(c10::get_default_dtype_as_scalartype())));
  return select(is_nan(x), x, convert(x < 0, x.dtype()) * std::numbers::pi);
}

// Elementwise results lie in memory as their input does.
auto keeping_strides(Value (*function)(const Value&)) {
  return [function](Outputs& out, const Tensor& self) {
    Value result = function(tensor::read(self));
    out.declare(0, self.sizes(), tensor::strides_like(self, at::MemoryFormat::Preserve),
                tensor::to_scalar_type(result.dtype()));
    return result;
  };
}

Value magnitude(const Value& x) {
  require(x.dtype() != DType::kBool, kDType);
  return abs(x);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  lower(m, "_fft_c2c", between_complex);
  lower(m, "_fft_r2c", from_real);
  lower(m, "_fft_c2r", to_real);
  lower(m, "complex", from_parts);
  lower(m, "polar", polar);
  lower(m, "abs", keeping_strides(magnitude));
  lower(m, "angle", keeping_strides(angle));
  lower(m, "conj_physical.out", keeping_strides(graph::conj));
}

}  // namespace lockstep::ops
