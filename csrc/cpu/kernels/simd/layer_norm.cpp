#include <cmath>

#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/sum.h"
#include "cpu/kernels/simd/tiles.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

constexpr int64_t kMostInGroup = 8;

// Each of a row's statistics waits for the one before. So rows take each phase in groups, whose
// waits overlap, and which stay in the nearest cache meanwhile.
int64_t rows_in_group(int64_t length) {
  return std::clamp<int64_t>(2048 / length, 1, kMostInGroup);
}

}  // namespace

void layer_norm(const FloatCall& call) {
  const int64_t rows = call.results[1].size();
  const int64_t length = call.operands[1].size();
  const int64_t group = rows_in_group(length);
  const auto count = static_cast<float>(length);
  const auto centres = encoding::decode<bool>(call.parameters);
  const auto [input, weight, bias, epsilon] = call.inputs<4>();
  const auto [output, means, inverse_stds] = call.outputs<3>();
  call.for_each_row(parts(rows, group), group * length, [&](int64_t index) {
    const auto for_each_in_group = [&](const auto& visit) {
      for (int64_t row = index * group; row < std::min(rows, (index + 1) * group); ++row)
        visit(row, input + (row * length));
    };
    // From the first element, so that the mean of equal numbers is that number. Then again, since
    // that element may be far from the rest.
    for_each_in_group([&](int64_t row, const float* x) { means[row] = centres ? x[0] : 0; });
    for (int pass = 0; centres && pass < 2; ++pass) {
      for_each_in_group([&](int64_t row, const float* x) {
        const float origin = std::isfinite(means[row]) ? means[row] : 0;
        means[row] =
            origin + (sum_along(length, [&](auto part) { return part.get(x) - origin; }) / count);
      });
    }
    for_each_in_group([&](int64_t row, const float* x) {
      const float spread = sum_along(length, [&](auto part) {
        const Vector centred = part.get(x) - means[row];
        return centred * centred;
      });
      inverse_stds[row] = 1 / std::sqrt((spread / count) + *epsilon);
    });
    for_each_in_group([&](int64_t row, const float* x) {
      const float mean = means[row];
      const float inverse_std = inverse_stds[row];
      float* const y = output + (row * length);
      along(length, [=](auto part) {
        part.put(y, ((part.get(x) - mean) * inverse_std * part.get(weight)) + part.get(bias));
      });
    });
  });
}

void layer_norm_backward(const FloatCall& call) {
  // Blocks of rows sum their share of the parameters' gradients apart, whatever the threads.
  constexpr int64_t kBlock = 128;
  const int64_t rows = call.operands[2].size();
  const int64_t length = call.operands[4].size();
  const int64_t group = rows_in_group(length);
  const auto count = static_cast<float>(length);
  const auto centres = encoding::decode<bool>(call.parameters);
  const auto [grads, input, means, inverse_stds, weight] = call.inputs<5>();
  const auto [output, of_weight, of_bias] = call.outputs<3>();
  std::vector<float> weight_shares(parts(rows, kBlock) * length);
  std::vector<float> bias_shares(weight_shares.size());
  call.for_each(parts(rows, kBlock), call.task_count(rows * length) > 1, [&](int64_t block) {
    float* const grad_weight = weight_shares.data() + (block * length);
    float* const grad_bias = bias_shares.data() + (block * length);
    const int64_t end = std::min(rows, (block + 1) * kBlock);
    for (int64_t first = block * kBlock; first < end; first += group) {
      std::array<float, kMostInGroup> shifts{};
      std::array<float, kMostInGroup> tilts{};
      const auto for_each_in_group = [&](const auto& visit) {
        for (int64_t row = first; row < std::min(end, first + group); ++row) {
          const float mean = means[row];
          const float inverse_std = inverse_stds[row];
          const float* const grad = grads + (row * length);
          const float* const x = input + (row * length);
          visit(
              row, [=](auto part) { return part.get(grad); },
              [=](auto part) { return (part.get(x) - mean) * inverse_std; });
        }
      };
      for_each_in_group([&](int64_t row, const auto& slope, const auto& z) {
        const auto g = [&](auto part) { return slope(part) * part.get(weight); };
        if (centres) shifts[row - first] = sum_along(length, g) / count;
        tilts[row - first] =
            sum_along(length, [&](auto part) { return g(part) * z(part); }) / count;
      });
      for_each_in_group([&](int64_t row, const auto& slope_of, const auto& z) {
        const float shift = shifts[row - first];
        const float tilt = tilts[row - first];
        const float inverse_std = inverse_stds[row];
        float* const y = output + (row * length);
        along(length, [=](auto part) {
          const Vector slope = slope_of(part);
          const Vector standardised = z(part);
          part.put(y, ((slope * part.get(weight)) - shift - (standardised * tilt)) * inverse_std);
          part.put(grad_weight, part.get(grad_weight) + (slope * standardised));
          part.put(grad_bias, part.get(grad_bias) + slope);
        });
      });
    }
  });
  add_up(weight_shares, std::span(of_weight, length));
  add_up(bias_shares, std::span(of_bias, length));
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
