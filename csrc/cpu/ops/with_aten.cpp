// The ops that ATen's kernels serve best: running totals and extremes, Fourier transforms, exp2,
// log2 and log10, and whatever the rules ask for, such as LAPACK's factorisations.

#include "cpu/ops/aten_lowering.h"
#include "ops/call_checks.h"

namespace lockstep::cpu {
namespace {

// ATen has few kernels for the wider ones.
bool is_unsigned(DType dtype) { return is_integer(dtype) && !is_signed(dtype); }

Values in_fewer_passes(const c10::OperatorName& op, const Value& x, Arguments options,
                       std::span<const graph::Shape> results) {
  if (x.size() <= 1 || results.front().size() == 0 || is_unsigned(x.dtype())) return {};
  std::vector<c10::IValue> arguments{stand_in()};
  arguments.insert(arguments.end(), options.begin(), options.end());
  const std::vector layouts(results.size(), Layout::kRowMajor);
  return custom_call(kAtenCall, {x}, results,
                     encode_aten_call(op, arguments, std::array{Layout::kRowMajor}, layouts));
}

Value library_call(const c10::OperatorName& op, Arguments arguments, at::TensorList outputs) {
  const auto layout_of = [](const Tensor& x) {
    if (x.numel() == 0) return Layout::kAbsent;
    return !x.is_contiguous() && x.is_contiguous(at::MemoryFormat::ChannelsLast)
               ? Layout::kChannelsLast
               : Layout::kRowMajor;
  };
  Values operands;
  std::vector<Layout> operand_layouts;
  for_each_tensor(arguments, [&](const Tensor& x) {
    operand_layouts.push_back(layout_of(x));
    if (x.numel() > 0) operands.push_back(to_layout(tensor::read(x), layout_of(x)));
  });
  std::vector<graph::Shape> shapes;
  std::vector<Layout> layouts;
  for (const Tensor& x : outputs) {
    layouts.push_back(layout_of(x));
    if (x.numel() > 0) shapes.emplace_back(tensor::dtype_of(x), to_layout(x.sizes(), layout_of(x)));
  }
  shapes.emplace_back(DType::kBool, Ints());
  const Values results = custom_call(kAtenAttempt, std::move(operands), shapes,
                                     encode_aten_call(op, arguments, operand_layouts, layouts));
  auto result = results.begin();
  for (const Tensor& x : outputs) {
    if (x.numel() > 0) tensor::write(x, from_layout(*result++, layout_of(x)));
  }
  return results.back();
}

}  // namespace

void specialise_with_aten(KernelPlatform& platform) {
  platform.add_library_kernel(kAtenCall, aten_call);
  platform.add_library_kernel(kAtenAttempt, aten_attempt);
  platform.specialise(hooks::library_call, library_call);
  if (platform.settings().partitions) return;  // ATen would get the whole batch on every device.
  platform.specialise(hooks::in_fewer_passes, in_fewer_passes);
}

}  // namespace lockstep::cpu
