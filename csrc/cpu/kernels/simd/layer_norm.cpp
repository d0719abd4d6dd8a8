#include <cmath>

#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/sum.h"
#include "cpu/kernels/simd/tiles.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

void layer_norm(const FloatCall& call) {
  const int64_t length = call.operands[1].size();
  const auto count = static_cast<float>(length);
  const auto [input, weight, bias, epsilon] = call.inputs<4>();
  const auto [output, means, inverse_stds] = call.outputs<3>();
  call.for_each_row(call.results[1].size(), length, [&](int64_t row) {
    const float* const x = input + (row * length);
    float* const y = output + (row * length);
    const auto mean_from = [&](float guess) {
      const float origin = std::isfinite(guess) ? guess : 0;
      return origin + (sum_along(length, [&](auto part) { return part.get(x) - origin; }) / count);
    };
    // From the first element, so that the mean of equal numbers is that number. Then again, since
    // that element may be far from the rest.
    const float mean = mean_from(mean_from(x[0]));
    const float spread = sum_along(length, [&](auto part) {
      const Vector centred = part.get(x) - mean;
      return centred * centred;
    });
    const float inverse_std = 1 / std::sqrt((spread / count) + *epsilon);
    along(length, [&](auto part) {
      part.put(y, ((part.get(x) - mean) * inverse_std * part.get(weight)) + part.get(bias));
    });
    means[row] = mean;
    inverse_stds[row] = inverse_std;
  });
}

void layer_norm_backward(const FloatCall& call) {
  // Blocks of rows sum their share of the parameters' gradients apart, whatever the threads.
  constexpr int64_t kBlock = 128;
  const int64_t rows = call.operands[2].size();
  const int64_t length = call.operands[4].size();
  const auto count = static_cast<float>(length);
  const auto [grads, input, means, inverse_stds, weight] = call.inputs<5>();
  const auto [output, of_weight, of_bias] = call.outputs<3>();
  std::vector<float> weight_shares(parts(rows, kBlock) * length);
  std::vector<float> bias_shares(weight_shares.size());
  call.for_each(parts(rows, kBlock), call.task_count(rows * length) > 1, [&](int64_t block) {
    float* const grad_weight = weight_shares.data() + (block * length);
    float* const grad_bias = bias_shares.data() + (block * length);
    for (int64_t row = block * kBlock; row < std::min(rows, (block + 1) * kBlock); ++row) {
      const float* const grad = grads + (row * length);
      const float* const x = input + (row * length);
      const float mean = means[row];
      const float inverse_std = inverse_stds[row];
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
  add_up(weight_shares, std::span(of_weight, length));
  add_up(bias_shares, std::span(of_bias, length));
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
