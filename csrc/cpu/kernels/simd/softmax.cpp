#include "cpu/kernels/simd/softmax.h"

#include <vector>

#include "cpu/kernels/simd/entries.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// Not inlined, so that both forms of the gradient give the same bits.
[[gnu::noinline]] void row_backward(Softmax kind, const float* grad, const float* y, int64_t length,
                                    float* out) {
  if (kind == Softmax::kLog) {
    const float sum = sum_along(length, [&](auto part) { return part.get(grad); });
    along(length, [&](auto part) { part.put(out, part.get(grad) - (exp(part.get(y)) * sum)); });
  } else {
    const float sum = sum_along(length, [&](auto part) { return part.get(grad) * part.get(y); });
    along(length, [&](auto part) { part.put(out, part.get(y) * (part.get(grad) - sum)); });
  }
}

}  // namespace

void softmax(const FloatCall& call) {
  const auto kind = encoding::decode<Softmax>(call.parameters);
  const int64_t length = call.results[0].dims.back();
  const float* const input = call.in(0);
  float* const output = call.out(0);
  call.for_each_row(call.results[0].size() / length, length, [&](int64_t row) {
    softmax_along(kind, input + (row * length), length, output + (row * length));
  });
}

void softmax_backward(const FloatCall& call) {
  const auto kind = encoding::decode<Softmax>(call.parameters);
  const int64_t length = call.results[0].dims.back();
  call.for_each_row(call.results[0].size() / length, length, [&](int64_t row) {
    const float* const y = call.in(1) + (row * length);
    float* const out = call.out(0) + (row * length);
    if (call.operands.size() == 2) {
      row_backward(kind, call.in(0) + (row * length), y, length, out);
      return;
    }
    // Zeros, and a spare one for a place that is out of range.
    thread_local std::vector<float> grad;
    grad.resize(length + 1);
    const auto place =
        std::min<uint64_t>(reinterpret_cast<const int64_t*>(call.operands[2].data)[row], length);
    grad[place] = call.in(0)[row];
    row_backward(kind, grad.data(), y, length, out);
    grad[place] = 0;
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
