// The ops that ATen's kernels serve best: pooling, grid sampling, and large products in bfloat16.

#include "cpu/ops/aten_lowering.h"

namespace lockstep::cpu {
namespace {

bool pooling(const c10::OperatorName& op, Arguments arguments, Outputs& out, int64_t rank) {
  // Only the kernels of two-dimensional pooling have a channels-last form.
  call_aten(op, arguments, out, rank == 2 ? Formats() : Formats{.images = Layout::kRowMajor});
  return true;
}

Value product_in_bfloat16(const Value& left, const Value& right, int64_t left_dim,
                          int64_t right_dim, const Value& bias) {
  constexpr int64_t kFewestTerms = 1 << 22;
  const int64_t columns = right.dim(1 - right_dim);
  if (left.dtype() != DType::kBF16 || left.size() * columns < kFewestTerms) return {};
  using enum Layout;
  std::vector layouts{left_dim == 1 ? kRowMajor : kTransposed,
                      right_dim == 0 ? kRowMajor : kTransposed};
  if (bias) layouts.insert(layouts.begin(), kRowMajor);
  // Any tensor can stand for an operand.
  std::vector<c10::IValue> arguments(layouts.size(), Tensor(at::detail::empty_meta({}, at::kByte)));
  if (bias) arguments.insert(arguments.end(), {1, 1});
  const graph::Shape shape(left.dtype(), {left.dim(1 - left_dim), columns});
  const Ints call = encode_aten_call({bias ? "aten::addmm" : "aten::mm", "out"}, arguments, layouts,
                                     std::array{kRowMajor});
  return custom_call(kAtenCall, bias ? Values{bias, left, right} : Values{left, right}, {&shape, 1},
                     call)[0];
}

}  // namespace

void specialise_with_aten(KernelPlatform& platform) {
  platform.add_kernel(kAtenCall, aten_call);
  platform.specialise(hooks::pooling, pooling);
  // ATen's products use these instructions, and Lockstep's kernel does not.
  if (__builtin_cpu_supports("avx512bf16"))
    platform.specialise(hooks::linear_product, product_in_bfloat16);
}

}  // namespace lockstep::cpu
