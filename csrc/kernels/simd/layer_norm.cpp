#include <cmath>

#include "kernels/simd/entries.h"
#include "kernels/simd/tiles.h"

namespace lockstep::kernels::LOCKSTEP_ISA {

void layer_norm(const Call& call) {
  const int64_t length = call.operand(1).size();
  const auto count = static_cast<float>(length);
  const float* const input = call.in(0);
  const float* const weight = call.in(1);
  const float* const bias = call.in(2);
  const float epsilon = *call.in(3);
  const std::array outputs{call.out(0), call.out(1), call.out(2)};
  call.for_each_row(call.result(1).size(), length, [&](int64_t row) {
    const float* const x = input + (row * length);
    float* const y = outputs[0] + (row * length);
    const float mean = sum_along(length, [&](auto part) { return part.get(x); }) / count;
    const float spread = sum_along(length, [&](auto part) {
      const Vector centred = part.get(x) - mean;
      return centred * centred;
    });
    const float inverse_std = 1 / std::sqrt((spread / count) + epsilon);
    along(length, [&](auto part) {
      part.put(y, ((part.get(x) - mean) * inverse_std * part.get(weight)) + part.get(bias));
    });
    outputs[1][row] = mean;
    outputs[2][row] = inverse_std;
  });
}

void layer_norm_backward(const Call& call) {
  // Blocks of rows sum their share of the parameters' gradients apart, whatever the threads.
  constexpr int64_t kBlock = 128;
  const int64_t rows = call.operand(2).size();
  const int64_t length = call.operand(4).size();
  const auto count = static_cast<float>(length);
  const std::array inputs{call.in(0), call.in(1), call.in(2), call.in(3)};
  const float* const weight = call.in(4);
  float* const output = call.out(0);
  std::vector<float> shares(parts(rows, kBlock) * 2 * length);
  call.for_each(parts(rows, kBlock), call.task_count(rows * length) > 1, [&](int64_t block) {
    float* const grad_weight = shares.data() + (block * 2 * length);
    float* const grad_bias = grad_weight + length;
    for (int64_t row = block * kBlock; row < std::min(rows, (block + 1) * kBlock); ++row) {
      const float* const grad = inputs[0] + (row * length);
      const float* const x = inputs[1] + (row * length);
      const float mean = inputs[2][row];
      const float inverse_std = inputs[3][row];
      const auto z = [&](auto part) { return (part.get(x) - mean) * inverse_std; };
      const auto g = [&](auto part) { return part.get(grad) * part.get(weight); };
      const float shift = sum_along(length, g) / count;
      const float tilt = sum_along(length, [&](auto part) { return g(part) * z(part); }) / count;
      along(length, [&](auto part) {
        const Vector slope = part.get(grad);
        const Vector standardised = z(part);
        part.put(output + (row * length), (g(part) - shift - (standardised * tilt)) * inverse_std);
        part.put(grad_weight, part.get(grad_weight) + (slope * standardised));
        part.put(grad_bias, part.get(grad_bias) + slope);
      });
    }
  });
  for (int64_t block = 1; block < parts(rows, kBlock); ++block) {
    for (int64_t i = 0; i < 2 * length; ++i) shares[i] += shares[(block * 2 * length) + i];
  }
  std::copy_n(shares.data(), length, call.out(1));
  std::copy_n(shares.data() + length, length, call.out(2));
}

}  // namespace lockstep::kernels::LOCKSTEP_ISA
