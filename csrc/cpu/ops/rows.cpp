// Softmax, norms and sorts along the last dims.

#include "cpu/ops/patterns.h"
#include "cpu/ops/registry.h"

namespace lockstep::cpu {
namespace {

// Shorter rows are left to XLA.
constexpr int64_t kShortestRow = 8;

kernels::Softmax kernel_kind(Softmax kind) {
  if (kind == Softmax::kLog) return kernels::Softmax::kLog;
  return kind == Softmax::kSafe ? kernels::Softmax::kSafe : kernels::Softmax::kPlain;
}

Value along_rows(const char* kernel, Softmax kind, Values operands, int64_t dim) {
  const Value& x = operands[operands.size() > 1 ? 1 : 0];
  if (!suits_kernels(x) || x.rank() == 0 || wrap_dims(dim, x.rank()).front() != x.rank() - 1 ||
      x.dims().back() < kShortestRow) {
    return {};
  }
  const graph::Shape shape = x.shape().with(DType::kF32);
  for (Value& operand : operands) operand = to_math(operand);
  return custom_call(kernel, std::move(operands), {&shape, 1},
                     encoding::encode(kernel_kind(kind)))[0];
}

Value softmax(Softmax kind, const Value& x, int64_t dim) {
  return along_rows(kernels::kSoftmax, kind, {x}, dim);
}

Value softmax_backward(Softmax kind, const Value& grad, const Value& output, int64_t dim) {
  if (const Values sparse = as_one_in_each_row(grad); !sparse.empty())
    return along_rows(kernels::kSoftmaxBackward, kind, {sparse[0], output, sparse[1]}, dim);
  return along_rows(kernels::kSoftmaxBackward, kind, {grad, output}, dim);
}

// An absent operand as a kernel takes it.
Value filled(const Value& operand, graph::IntSpan dims, double neutral) {
  return operand ? to_math(operand) : broadcast(constant(DType::kF32, neutral), dims);
}

Values layer_norm(const Value& input, graph::IntSpan row, const Value& weight, const Value& bias,
                  double epsilon, bool centres) {
  if (!suits_kernels(input)) return {};
  Ints kept = input.dims();
  std::fill(kept.end() - std::ssize(row), kept.end(), 1);
  const graph::Shape statistic(DType::kF32, kept);
  return custom_call(kernels::kLayerNorm,
                     {to_math(input), filled(weight, row, 1), filled(bias, row, 0),
                      tensor::scalar(epsilon, DType::kF32)},
                     std::array{input.shape().with(DType::kF32), statistic, statistic},
                     encoding::encode(centres));
}

Values layer_norm_backward(const Value& grad, const Value& input, graph::IntSpan row,
                           const Value& mean, const Value& inverse_std, const Value& weight) {
  const graph::Shape parameter(DType::kF32, row);
  // In a very short row the terms cancel, and the kernel's fused products would leave a residue.
  if (!suits_kernels(input) || parameter.size() < kShortestRow) return {};
  const int64_t rows = input.size() / parameter.size();
  const Value centre = filled(mean, inverse_std.dims(), 0);
  require(grad.shape() == input.shape() && centre.size() == rows && inverse_std.size() == rows,
          kShapes);
  return custom_call(kernels::kLayerNormBackward,
                     {to_math(grad), to_math(input), convert(centre, DType::kF32),
                      convert(inverse_std, DType::kF32), filled(weight, row, 1)},
                     std::array{input.shape().with(DType::kF32), parameter, parameter},
                     encoding::encode(static_cast<bool>(mean)));
}

Values top_k(const Value& rows, int64_t count, bool descending) {
  if (!suits_kernels(rows) || count == 0 || rows.dims().back() > UINT32_MAX) return {};
  Ints dims = rows.dims();
  dims.back() = count;
  return custom_call(kernels::kTopK, {to_math(rows)},
                     std::array{graph::Shape(DType::kF32, dims), graph::Shape(DType::kI64, dims)},
                     encoding::encode(descending));
}

}  // namespace

void specialise_rows(KernelPlatform& platform) {
  platform.specialise(hooks::softmax, softmax);
  platform.specialise(hooks::softmax_backward, softmax_backward);
  platform.specialise(hooks::layer_norm, layer_norm);
  platform.specialise(hooks::layer_norm_backward, layer_norm_backward);
  if (platform.settings().partitions) return;  // cpu/xla/splitting.cpp cannot split this call.
  platform.specialise(hooks::top_k, top_k);
}

}  // namespace lockstep::cpu
