#include <cmath>

#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/vector.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

void softmax(const FloatCall& call) {
  const auto kind = encoding::decode<Softmax>(call.parameters);
  const int64_t length = call.results[0].dims.back();
  const float* const input = call.in(0);
  float* const output = call.out(0);
  call.for_each_row(call.results[0].size() / length, length, [&](int64_t row) {
    const float* const x = input + (row * length);
    float* const y = output + (row * length);
    float top = greatest(x, length);
    if (kind == Softmax::kSafe && top == -kInfinity) top = 0;
    const float sum = sum_along(length, [&](auto part) {
      const Vector weights = exp(part.get(x) - top);
      if (kind != Softmax::kLog) part.put(y, weights);
      return weights;
    });
    if (kind == Softmax::kLog) {
      along(length, [&, log = std::log(sum)](auto part) { part.put(y, part.get(x) - top - log); });
    } else if (sum != 0) {
      along(length, [&, share = 1 / sum](auto part) { part.put(y, part.get(y) * share); });
    }
  });
}

void softmax_backward(const FloatCall& call) {
  const auto kind = encoding::decode<Softmax>(call.parameters);
  const int64_t length = call.results[0].dims.back();
  const auto [grads, softmaxes] = call.inputs<2>();
  float* const output = call.out(0);
  call.for_each_row(call.results[0].size() / length, length, [&](int64_t row) {
    const float* const grad = grads + (row * length);
    const float* const y = softmaxes + (row * length);
    float* const out = output + (row * length);
    if (kind == Softmax::kLog) {
      const float sum = sum_along(length, [&](auto part) { return part.get(grad); });
      along(length, [&](auto part) { part.put(out, part.get(grad) - (exp(part.get(y)) * sum)); });
    } else {
      const float sum = sum_along(length, [&](auto part) { return part.get(grad) * part.get(y); });
      along(length, [&](auto part) { part.put(out, part.get(y) * (part.get(grad) - sum)); });
    }
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
