// The products of a mixture of experts, whose sizes are data. Each is a call of the usual kernel.

#include "cpu/kernels/simd/entries.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

void grouped_matmul(const FloatCall& call) {
  const auto [length, left_strides, right_strides] = MatmulParameters::decode(call.parameters);
  const Array& result = call.results[0];
  const bool divides_rows = result.dims.size() == 2;
  const auto [rows, columns] = std::pair(result.dims.end()[-2], result.dims.back());
  const auto* const ends = call.in<int32_t>(2);
  const auto from = [](Array array, int64_t offset) {
    array.data += offset * byte_size(array.dtype);
    return array;
  };
  const auto clear = [](const Array& array) { std::ranges::fill(array.bytes(), std::byte{}); };
  int64_t begin = 0;
  for (int64_t group = 0; group < call.operands[2].size(); ++group) {
    const int64_t count =
        std::clamp<int64_t>(ends[group], begin, divides_rows ? rows : length) - begin;
    const std::array dims{divides_rows ? count : rows, columns};
    Array out = from(result, (divides_rows ? begin : group * rows) * columns);
    out.dims = dims;
    const std::array operands{
        from(call.operands[0], begin * left_strides[divides_rows ? 0 : 1]),
        from(call.operands[1], divides_rows ? group * length * columns : begin * right_strides[0])};
    const graph::Ints parameters =
        MatmulParameters{divides_rows ? length : count, left_strides, right_strides}.encode();
    const FloatCall product{{operands, {&out, 1}, parameters, call.caller}};
    begin += count;
    if (count == 0) {
      clear(out);
#if LOCKSTEP_LANES == 16
    } else if (result.dtype == graph::DType::kBF16) {
      matmul_bfloat16(product);
#endif
    } else if (operands[1].dtype != result.dtype) {
      thin_matmul(product);
    } else {
      matmul(product);
    }
  }
  const std::array rest{rows - begin, columns};
  if (divides_rows) clear({from(result, begin * columns).data, result.dtype, rest});
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
