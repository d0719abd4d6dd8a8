// Products that need not widen or pack a matrix first, and those of a mixture of experts.

#include <ATen/Version.h>

#include "cpu/ops/aten_lowering.h"
#include "cpu/ops/patterns.h"

namespace lockstep::cpu {
namespace {

Ints strides_of(const Value& x, bool is_turned) {
  Ints strides = graph::row_major_strides(x.dims());
  if (is_turned) std::swap(strides[x.rank() - 2], strides.back());
  return strides;
}

// The dims count from the matrix's first.
Value product_by_kernel(const char* kernel, Values operands, int64_t left_dim, int64_t right_dim,
                        graph::Shape shape) {
  const Ints parameters = kernels::MatmulParameters{operands[0].dim(shape.rank() - 2 + left_dim),
                                                    strides_of(operands[0], left_dim == 0),
                                                    strides_of(operands[1], right_dim == 1)}
                              .encode();
  return custom_call(kernel, std::move(operands), {&shape, 1}, parameters)[0];
}

Value product_by_aten(const Value& left, const Value& right, int64_t left_dim, int64_t right_dim,
                      const Value& bias, graph::Shape shape) {
  using enum Layout;
  std::vector layouts{left_dim == 1 ? kRowMajor : kTransposed,
                      right_dim == 0 ? kRowMajor : kTransposed};
  if (bias) layouts.insert(layouts.begin(), kRowMajor);
  std::vector<c10::IValue> arguments(layouts.size(), stand_in());
  if (bias) arguments.insert(arguments.end(), {1, 1});
  const char* const plain = shape.rank() == 2 ? "aten::mm" : "aten::bmm";
  const Ints call = encode_aten_call({bias ? "aten::addmm" : plain, "out"}, arguments, layouts,
                                     std::array{kRowMajor});
  return custom_call(kAtenCall, bias ? Values{bias, left, right} : Values{left, right}, {&shape, 1},
                     call)[0];
}

// As in generating tokens, which takes as long as reading the matrix does.
bool suits_thin_kernel(const Value& right, int64_t right_dim, int64_t rows) {
  constexpr int64_t kLargeMatrix = 1 << 12;
  constexpr int64_t kShortestSum = 64;
  if (!suits_kernels(right) || right.rank() > 2 || right.size() < kLargeMatrix ||
      right.dim(right_dim) < kShortestSum || rows > right.dim(1 - right_dim))
    return false;
  if (rows <= kernels::kThin) return right.dtype() != DType::kF32;
  // More rows gain only by not transposing the matrix, and wider vectors let more gain.
  static const int64_t most_rows =
      kernels::kMostVectors / (at::get_cpu_capability() == "AVX512" ? 1 : 2);
  return rows <= most_rows && right_dim == 1 && right.dim(1) >= 4 * kShortestSum &&
         !(right.dtype() == DType::kBF16 && has_bfloat16_products());
}

Value matrix_product(const Value& left, const Value& right, int64_t left_dim, int64_t right_dim,
                     const Value& bias) {
  constexpr int64_t kManyTerms = 1 << 22;
  if (left.size() == 0 || right.size() == 0) return {};
  const int64_t batch_rank = left.rank() - 2;
  const int64_t rows = left.dim(batch_rank + 1 - left_dim);
  const int64_t columns = right.dim(batch_rank + 1 - right_dim);
  if (suits_thin_kernel(right, right_dim, rows)) {
    const Value sums = product_by_kernel(kernels::kThinMatmul, {to_math(left), right}, left_dim,
                                         right_dim, {DType::kF32, {rows, columns}});
    return convert(bias ? sums + broadcast(to_math(bias), sums.dims()) : sums, left.dtype());
  }
  if (left.dtype() != DType::kBF16) return {};
  const graph::Shape shape(
      DType::kBF16,
      graph::joined(graph::IntSpan(left.dims()).first(batch_rank), Ints{rows, columns}));
  if (has_matrix_unit() && left.size() * columns >= kManyTerms)
    return product_by_aten(left, right, left_dim, right_dim, bias, shape);
  if (!has_bfloat16_products() || std::min(rows, columns) <= kernels::kThin) return {};
  const Value wide = before_narrowing(right);
  Values operands{left, wide ? wide : right};
  if (bias) operands.push_back(to_math(bias));
  return product_by_kernel(kernels::kMatmulBFloat16, std::move(operands), left_dim, right_dim,
                           shape);
}

// Empty where ATen's is the quicker. In float32 that reaches only a third of some processors' peak.
Value grouped_product(const Value& left, const Value& right, int64_t left_dim, int64_t right_dim,
                      const Value& ends) {
  if (!suits_kernels(left)) return {};
  const int64_t depth = left.dim(left_dim);
  Ints dims{left.dim(1 - left_dim), right.dim(right.rank() - 1 - right_dim)};
  // As in generating tokens, where most experts have a few rows or none.
  const bool is_thin = right.rank() == 3 && dims[0] <= kernels::kThin * ends.size();
  const bool is_bfloat16 = left.dtype() == DType::kBF16 && !is_thin;
  // ATen takes only rows of a multiple of 16 bytes.
  if (is_bfloat16 && has_matrix_unit() && depth % 8 == 0 && dims[1] % 8 == 0) return {};
  if (right.rank() == 2) dims.insert(dims.begin(), ends.size());
  const bool stays_narrow = is_bfloat16 && has_bfloat16_products();
  const graph::Shape shape(stays_narrow ? DType::kBF16 : DType::kF32, dims);
  const Ints right_strides = strides_of(right, right_dim == 1);
  const Ints parameters = kernels::MatmulParameters{depth, strides_of(left, left_dim == 0),
                                                    graph::IntSpan(right_strides).last(2)}
                              .encode();
  Values operands{convert(left, shape.dtype()), is_thin ? right : convert(right, shape.dtype()),
                  ends};
  return convert(
      custom_call(kernels::kGroupedMatmul, std::move(operands), {&shape, 1}, parameters)[0],
      left.dtype());
}

}  // namespace

void specialise_products(KernelPlatform& platform) {
  platform.specialise(hooks::grouped_product, grouped_product);
  if (platform.settings().partitions) return;  // cpu/xla/splitting.cpp cannot split these calls.
  platform.specialise(hooks::matrix_product, matrix_product);
}

}  // namespace lockstep::cpu
