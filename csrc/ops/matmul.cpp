// Matrix products.

#include "ops/matmul.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/addmm_meta.h>
#include <ATen/ops/addmv_meta.h>
#include <ATen/ops/baddbmm_meta.h>
#include <ATen/ops/bmm_meta.h>
#include <ATen/ops/mm_meta.h>

#include "ops/hooks.h"
#include "ops/precision.h"

namespace lockstep::ops {
namespace {

// A compiler adds up the terms of a thin product one by one, which is 3% off for a long one. The
// thinner it is, the less a sum of products costs instead.
bool suits_a_sum(int64_t rows, int64_t depth, int64_t columns) {
  const auto [fewer, more] = std::minmax(rows, columns);
  if (depth == 0 || fewer == 0) return false;
  return more == 1 || (more < 4 && depth >= 1 << 11) || (fewer == 1 && depth >= 1 << 16);
}

// Contracts the left's last dim, and leaves 16-bit floats widened for the caller to add to.
Value product(const Value& a, const Value& b) {
  TORCH_CHECK(a.dtype() == b.dtype(), "expected both operands to have the same dtype, but got ",
              tensor::to_scalar_type(a.dtype()), " and ", tensor::to_scalar_type(b.dtype()));
  require(a.dtype() != DType::kBool, kDType);
  const int64_t batch_rank = a.rank() == 3 ? 1 : 0;
  const int64_t depth = a.dims().back();
  const int64_t rows = a.rank() > 1 ? a.dim(batch_rank) : 1;
  if (suits_a_sum(rows, depth, b.rank() > 1 ? b.dims().back() : 1)) {
    const int64_t summed = a.rank() - 1;
    Ints dims = a.dims();
    Ints of_b = graph::joined(graph::range(0, batch_rank), Ints{summed});
    if (b.rank() > 1) {
      dims.push_back(b.dims().back());
      of_b.push_back(a.rank());
    }
    return sum(broadcast_in_dims(to_math(a), dims, graph::range(0, a.rank())) *
                   broadcast_in_dims(to_math(b), dims, of_b),
               Ints{summed});
  }
  return wide_dot(a, b, batch_rank, a.rank() - 1, batch_rank);
}

bool is_turned(const Tensor& x) { return x.stride(-1) != 1 && x.stride(-2) == 1; }

// By the platform, if it will. It takes each matrix as that lies in memory.
Value product_by(decltype(hooks::matrix_product)& hook, const Tensor& a, const Tensor& b,
                 const Value& third) {
  if (a.dtype() != b.dtype() || !hook.is_filled()) return {};
  const auto as_it_lies = [&](const Tensor& x) {
    const Value value = tensor::read(x);
    return is_turned(x) ? transpose(value, x.dim() == 2 ? Ints{1, 0} : Ints{0, 2, 1}) : value;
  };
  return hook(as_it_lies(a), as_it_lies(b), is_turned(a) ? 0 : 1, is_turned(b) ? 1 : 0, third);
}

// A platform can spare a pass where the portable product would widen or turn a matrix.
Value special_product(const Tensor& a, const Tensor& b, const Value& bias = {}) {
  return a.itemsize() == 2 || (b.dim() == 2 && is_turned(b))
             ? product_by(hooks::matrix_product, a, b, bias)
             : Value();
}

Value matrix_product(const Tensor& a, const Tensor& b) {
  if (Value special = special_product(a, b)) return special;
  return product(tensor::read(a), tensor::read(b));
}

bool is_default(const Scalar& factor) { return factor.isIntegral(false) && factor.equal(1); }

Value scaled(const Value& x, const Scalar& factor) {
  return is_default(factor) ? x : x * tensor::checked_scalar(factor, x.dtype());
}

Value add_product(const Value& bias, const Value& a, const Value& b, const Scalar& beta,
                  const Scalar& alpha) {
  Value result = scaled(product(a, b), alpha);
  require(bias.dtype() == a.dtype() && at::is_expandable_to(bias.dims(), result.dims()),
          kShapesOrDTypes);
  // A beta of 0 discards the bias, NaN and all.
  if (beta.equal(0)) return result;
  return result + scaled(broadcast(to_math(bias), result.dims()), beta);
}

Value add_matrix_product(const Value& bias, const Tensor& a, const Tensor& b, const Scalar& beta,
                         const Scalar& alpha) {
  if (is_default(beta) && is_default(alpha) && bias.dims() == Ints{b.size(1)}) {
    if (Value special = special_product(a, b, bias)) return special;
  }
  return add_product(bias, tensor::read(a), tensor::read(b), beta, alpha);
}

Value inner_product(const Value& a, const Value& b) {
  require(a.rank() == 1 && a.shape() == b.shape(), kShapesOrDTypes);
  return convert(product(a, b), a.dtype());
}

}  // namespace

Value grouped_product(const Tensor& a, const Tensor& b, const Tensor& ends) {
  return product_by(hooks::grouped_product, a, b, tensor::read(ends));
}

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  using namespace at::meta;
  lower<structured_mm>(m, "mm", matrix_product);
  lower<structured_bmm>(m, "bmm", matrix_product);
  lower<structured_addmm>(m, "addmm", add_matrix_product);
  lower<structured_baddbmm>(m, "baddbmm", add_product);
  lower<structured_addmv>(m, "addmv", add_product);
  lower(m, "dot", inner_product);
  lower(m, "vdot", [](const Value& a, const Value& b) { return inner_product(conj(a), b); });
}

}  // namespace lockstep::ops
