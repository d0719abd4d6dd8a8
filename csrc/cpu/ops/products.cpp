// Products in bfloat16 that need not be widened first.

#include "cpu/ops/aten_lowering.h"
#include "cpu/ops/patterns.h"

namespace lockstep::cpu {
namespace {

// The dims count from the matrix's first.
Value product_by_kernel(const char* kernel, Values operands, int64_t left_dim, int64_t right_dim,
                        graph::Shape shape) {
  const auto strides_of = [](const Value& x, bool is_turned) {
    Ints strides = graph::row_major_strides(x.dims());
    if (is_turned) std::swap(strides[x.rank() - 2], strides.back());
    return strides;
  };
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

Value narrow_product(const Value& left, const Value& right, int64_t left_dim, int64_t right_dim,
                     const Value& bias) {
  constexpr int64_t kLargeMatrix = 1 << 12;
  constexpr int64_t kManyTerms = 1 << 22;
  if (left.dtype() != DType::kBF16 || left.size() == 0 || right.size() == 0) return {};
  const int64_t batch_rank = left.rank() - 2;
  const int64_t rows = left.dim(batch_rank + 1 - left_dim);
  const int64_t columns = right.dim(batch_rank + 1 - right_dim);
  const graph::Shape shape(
      DType::kBF16,
      graph::joined(graph::IntSpan(left.dims()).first(batch_rank), Ints{rows, columns}));
  // As in generating a token, which takes as long as reading the matrix does.
  if (batch_rank == 0 && rows <= std::min(kernels::kThin, columns) &&
      right.size() >= kLargeMatrix) {
    const Value sums = product_by_kernel(kernels::kMatmul, {to_math(left), right}, left_dim,
                                         right_dim, shape.with(DType::kF32));
    return convert(bias ? sums + broadcast(to_math(bias), sums.dims()) : sums, DType::kBF16);
  }
  if (__builtin_cpu_supports("amx-bf16") && left.size() * columns >= kManyTerms)
    return product_by_aten(left, right, left_dim, right_dim, bias, shape);
  if (!has_bfloat16_products() || std::min(rows, columns) <= kernels::kThin) return {};
  const Value wide = before_narrowing(right);
  Values operands{left, wide ? wide : right};
  if (bias) operands.push_back(to_math(bias));
  return product_by_kernel(kernels::kMatmulBFloat16, std::move(operands), left_dim, right_dim,
                           shape);
}

}  // namespace

void specialise_products(KernelPlatform& platform) {
  platform.specialise(hooks::narrow_product, narrow_product);
}

}  // namespace lockstep::cpu
