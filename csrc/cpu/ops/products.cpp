// Products in bfloat16 that need not be widened first.

#include "cpu/ops/aten_lowering.h"

namespace lockstep::cpu {
namespace {

// As in generating a token, which takes as long as reading the matrix does.
Value product_with_vectors(const Value& left, const Value& right, int64_t left_dim,
                           int64_t right_dim, const Value& bias) {
  const Ints left_strides =
      graph::pick(graph::row_major_strides(left.dims()), Ints{1 - left_dim, left_dim});
  const Ints right_strides =
      graph::pick(graph::row_major_strides(right.dims()), Ints{right_dim, 1 - right_dim});
  const graph::Shape shape(DType::kF32, {left.dim(1 - left_dim), right.dim(1 - right_dim)});
  const Value sums = graph::custom_call(
      kernels::kMatmul, {to_math(left), right}, {&shape, 1},
      kernels::MatmulParameters{left.dim(left_dim), left_strides, right_strides}.encode())[0];
  return convert(bias ? sums + broadcast(to_math(bias), sums.dims()) : sums, left.dtype());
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
  if (left.dtype() != DType::kBF16 || left.size() == 0) return {};
  const int64_t batch_rank = left.rank() - 2;
  const int64_t rows = left.dim(batch_rank + 1 - left_dim);
  const int64_t columns = right.dim(batch_rank + 1 - right_dim);
  if (batch_rank == 0 && rows <= std::min(kernels::kThin, columns) && right.size() >= kLargeMatrix)
    return product_with_vectors(left, right, left_dim, right_dim, bias);
  if (!aten_is_faster_in_bfloat16() || left.size() * columns < kManyTerms) return {};
  const Ints dims =
      graph::joined(graph::IntSpan(left.dims()).first(batch_rank), Ints{rows, columns});
  return product_by_aten(left, right, left_dim, right_dim, bias, {left.dtype(), dims});
}

}  // namespace

void specialise_products(KernelPlatform& platform) {
  platform.specialise(hooks::narrow_product, narrow_product);
}

}  // namespace lockstep::cpu
