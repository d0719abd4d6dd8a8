// The ops that ATen's kernels serve best: pooling, running sums and products, large
// products in bfloat16, and whatever the rules ask for, such as LAPACK's factorisations.

#include "cpu/ops/aten_lowering.h"
#include "ops/call_checks.h"

namespace lockstep::cpu {
namespace {

bool pooling(const c10::OperatorName& op, Arguments arguments, Outputs& out, int64_t rank) {
  // Only the kernels of two-dimensional pooling have a channels-last form.
  call_aten(op, arguments, out, rank == 2 ? Formats() : Formats{.images = Layout::kRowMajor});
  return true;
}

// Any tensor can stand for an operand.
Tensor stand_in() { return Tensor(at::detail::empty_meta({}, at::kByte)); }

// In one pass, where the portable code takes log n.
Value accumulate(graph::Combiner combiner, const Value& x, int64_t dim) {
  const bool is_unsigned = is_integer(x.dtype()) && !is_signed(x.dtype());
  if (x.size() <= 1 || is_unsigned) return {};
  const std::array<c10::IValue, 3> arguments{stand_in(), dim, c10::IValue()};
  const std::array layouts{Layout::kRowMajor};
  const char* name = combiner == graph::Combiner::kSum ? "aten::cumsum" : "aten::cumprod";
  return custom_call(kAtenCall, {x}, std::array{x.shape()},
                     encode_aten_call({name, "out"}, arguments, layouts, layouts))[0];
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
  std::vector<c10::IValue> arguments(layouts.size(), stand_in());
  if (bias) arguments.insert(arguments.end(), {1, 1});
  const graph::Shape shape(left.dtype(), {left.dim(1 - left_dim), columns});
  const Ints call = encode_aten_call({bias ? "aten::addmm" : "aten::mm", "out"}, arguments, layouts,
                                     std::array{kRowMajor});
  return custom_call(kAtenCall, bias ? Values{bias, left, right} : Values{left, right}, {&shape, 1},
                     call)[0];
}

Value library_call(const c10::OperatorName& op, Arguments arguments, at::TensorList outputs) {
  const auto layout_of = [](const Tensor& x) {
    return x.numel() > 0 ? Layout::kRowMajor : Layout::kAbsent;
  };
  Values operands;
  std::vector<Layout> operand_layouts;
  for_each_tensor(arguments, [&](const Tensor& x) {
    operand_layouts.push_back(layout_of(x));
    if (x.numel() > 0) operands.push_back(tensor::read(x));
  });
  std::vector<graph::Shape> shapes;
  std::vector<Layout> layouts;
  for (const Tensor& x : outputs) {
    layouts.push_back(layout_of(x));
    if (x.numel() > 0) shapes.push_back(tensor::shape_of(x));
  }
  shapes.emplace_back(DType::kBool, Ints());
  const Values results = custom_call(kAtenAttempt, std::move(operands), shapes,
                                     encode_aten_call(op, arguments, operand_layouts, layouts));
  auto result = results.begin();
  for (const Tensor& x : outputs) {
    if (x.numel() > 0) tensor::write(x, *result++);
  }
  return results.back();
}

}  // namespace

void specialise_with_aten(KernelPlatform& platform) {
  platform.add_kernel(kAtenCall, aten_call);
  platform.add_kernel(kAtenAttempt, aten_attempt);
  platform.specialise(hooks::library_call, library_call);
  if (platform.settings().partitions) return;  // ATen would get the whole batch on every device.
  platform.specialise(hooks::pooling, pooling);
  platform.specialise(hooks::accumulate, accumulate);
  // ATen's products use these instructions, and Lockstep's kernel does not.
  if (__builtin_cpu_supports("avx512bf16"))
    platform.specialise(hooks::linear_product, product_in_bfloat16);
}

}  // namespace lockstep::cpu
