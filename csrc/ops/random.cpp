// Random draws, each a function of the generator's uniform bits.

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/searchsorted.h>

#include <cmath>
#include <numbers>

#include "ops/hooks.h"
#include "tensor/generator.h"

namespace lockstep::ops {
namespace {

using Generator = optional<at::Generator>;

int significand_bits(DType dtype) {
  switch (dtype) {
    case DType::kBF16: return 8;
    case DType::kF16: return 11;
    case DType::kF32: return 24;
    case DType::kF64: return 53;
    default: throw std::logic_error("only a float has a significand");
  }
}

Value bits_for(const Tensor& self, const Generator& generator) {
  at::assert_no_internal_overlap(self);
  return tensor::random_bits(self.sizes(), generator);
}

// In [0, 1), on a grid that `dtype` holds exactly, so that no rounding can reach 1.
Value unit(const Tensor& self, DType dtype, const Generator& generator) {
  if (dtype == DType::kF32) {
    at::assert_no_internal_overlap(self);
    if (Value special = hooks::uniform(self.sizes(), generator)) return special;
  }
  const int bits = significand_bits(dtype);
  const Value integers =
      convert(bits_for(self, generator) >> (64 - bits), bits < 32 ? DType::kI32 : DType::kI64);
  return convert(integers, math_type(dtype)) * std::ldexp(1.0, -bits);
}

Value uniform(const Tensor& self, double from, double to, const Generator& generator) {
  const DType dtype = tensor::dtype_of(self);
  require(is_float(dtype) && from <= to && std::isfinite(static_cast<float>(to - from)),
          "the dtype, or a parameter outside its range");
  const Value low = tensor::checked_scalar(from, dtype);
  const Value high = tensor::checked_scalar(to, dtype);
  const Value draws =
      convert(to_math(low) + unit(self, dtype, generator) * (to_math(high) - to_math(low)), dtype);
  return select(draws < high, draws, low);
}

// Box and Muller's transform.
Value wide_normal(const Tensor& self, double mean, double deviation, const Generator& generator) {
  require(is_float(tensor::dtype_of(self)) && deviation >= 0,
          "the dtype, or a parameter outside its range");
  const DType dtype = math_type(tensor::dtype_of(self));
  const Value radius = sqrt(-2 * log(1 - unit(self, dtype, generator)));
  const Value angle = (2 * std::numbers::pi) * unit(self, dtype, generator);
  return tensor::scalar(mean, dtype) + tensor::scalar(deviation, dtype) * radius * cos(angle);
}

Value normal(const Tensor& self, double mean, double deviation, const Generator& generator) {
  return convert(wide_normal(self, mean, deviation, generator), tensor::dtype_of(self));
}

Value log_normal(const Tensor& self, double mean, double deviation, const Generator& generator) {
  require(deviation > 0, "the dtype, or a parameter outside its range");
  return convert(exp(wide_normal(self, mean, deviation, generator)), tensor::dtype_of(self));
}

// Never 0, since samplers divide by it or take its logarithm.
Value unit_exponential(const Tensor& self, const Generator& generator) {
  return -log1p(-max(unit(self, DType::kF64, generator), 0x1p-54));
}

Value exponential(const Tensor& self, double rate, const Generator& generator) {
  require(self.is_floating_point() && rate > 0, "the dtype, or a parameter outside its range");
  return convert(unit_exponential(self, generator) / tensor::scalar(rate, DType::kF64),
                 tensor::dtype_of(self));
}

Value geometric(const Tensor& self, double probability, const Generator& generator) {
  require(!self.is_complex() && probability > 0 && probability < 1,
          "the dtype, or a parameter outside its range");
  const Value rate = tensor::scalar(-std::log1p(-probability), DType::kF64);
  return convert(ceil(unit_exponential(self, generator) / rate), tensor::dtype_of(self));
}

Value cauchy(const Tensor& self, double median, double width, const Generator& generator) {
  require(self.is_floating_point() && width > 0, "the dtype, or a parameter outside its range");
  const Value angle = std::numbers::pi * (unit(self, DType::kF64, generator) - 0.5);
  return convert(tensor::scalar(median, DType::kF64) +
                     tensor::scalar(width, DType::kF64) * sin(angle) / cos(angle),
                 tensor::dtype_of(self));
}

Value bernoulli_each(const Tensor& self, const Value& probabilities, const Generator& generator) {
  require(is_float(probabilities.dtype()) && !self.is_complex() &&
              at::is_expandable_to(probabilities.dims(), self.sizes()),
          kShapesOrDTypes);
  const Value p = broadcast(to_math(probabilities), self.sizes());
  return convert(
      unit(self, p.dtype(), generator) <
          check_that(p, (p >= 0) & (p <= 1), "bernoulli: a probability is not between 0 and 1"),
      tensor::dtype_of(self));
}

// With replacement, by inverting the distribution. Without, by a race of exponential clocks.
Value multinomial(const Tensor& given, int64_t count, bool replacement,
                  const Generator& generator) {
  require(given.is_floating_point() && (given.dim() == 1 || given.dim() == 2) &&
              given.numel() > 0 && count > 0 && (replacement || count <= given.size(-1)),
          kShapesOrDTypes);
  const int64_t last = given.dim() - 1;
  Value weights = convert(tensor::read(given), DType::kF64);
  const Value total = unreduce(sum(weights, Ints{last}), weights, Ints{last});
  weights = check_that(
      weights, (weights >= 0) & (total > 0) & (total < highest(DType::kF64)),
      "multinomial: the probabilities contain inf, nan or a negative number, or sum to 0");
  if (replacement && count > 1) {
    const Tensor edges = tensor::holding(weights).cumsum(-1);
    Ints sizes = given.sizes().vec();
    sizes.back() = count;
    const Tensor draws =
        edges.new_empty(sizes).uniform_(0, 1, generator).mul_(edges.narrow(-1, -1, 1));
    return tensor::read(at::searchsorted(edges, draws, false, true));
  }
  const Value speeds = weights / unit_exponential(given.contiguous(), generator);
  if (count == 1) return tensor::read(tensor::holding(speeds).argmax(-1, true));
  return narrow(sort(speeds, last, true)[1], last, 0, count);
}

Value bernoulli(const Tensor& self, double probability, const Generator& generator) {
  require(probability >= 0 && probability <= 1 && !self.is_complex(),
          "the dtype, or a parameter outside its range");
  return convert(unit(self, DType::kF32, generator) < tensor::scalar(probability, DType::kF32),
                 tensor::dtype_of(self));
}

Value random_integers(const Tensor& self, int64_t from, optional<int64_t> to,
                      const Generator& generator) {
  const DType dtype = tensor::dtype_of(self);
  require(is_integer(dtype) && to && from < *to, "the dtype, or a parameter outside its range");
  tensor::checked_scalar(from, dtype);
  tensor::checked_scalar(*to - 1, dtype);
  const uint64_t count = static_cast<uint64_t>(*to) - static_cast<uint64_t>(from);
  // Beyond this, the remainder would favour small numbers measurably.
  require(count <= uint64_t{1} << 40, "a range wider than 2**40");
  const Value offsets = bits_for(self, generator) % graph::scalar(DType::kU64, count);
  return convert(convert(offsets, DType::kI64) + graph::index_scalar(from), dtype);
}

Value random_below(const Tensor& self, int64_t to, const Generator& generator) {
  return random_integers(self, 0, to, generator);
}

Value permutation(Outputs& out, int64_t count, const Generator& generator) {
  require(count >= 0 && (out.dtype() == DType::kI64 || out.dtype() == DType::kI32),
          kShapesOrDTypes);
  return convert(sort(tensor::random_bits(Ints{count}, generator), 0, false)[1], out.dtype());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  lower(m, "uniform_", uniform);
  lower(m, "normal_", normal);
  lower(m, "bernoulli_.float", bernoulli);
  lower(m, "random_.from", random_integers);
  lower(m, "random_.to", random_below);
  lower(m, "randperm.generator_out", permutation);
  lower(m, "log_normal_", log_normal);
  lower(m, "exponential_", exponential);
  lower(m, "geometric_", geometric);
  lower(m, "cauchy_", cauchy);
  lower(m, "bernoulli_.Tensor", bernoulli_each);
  lower(m, "multinomial", multinomial);
}

}  // namespace lockstep::ops
