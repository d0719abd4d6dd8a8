#include <cmath>

#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/sum.h"
#include "cpu/kernels/simd/tiles.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// Each of a row's statistics waits for the one before. So rows take each phase in groups, which
// stay in the nearest cache meanwhile, and whose statistics are the lanes of one vector.
int64_t rows_in_group(int64_t length) { return std::clamp<int64_t>(2048 / length, 1, kLanes); }

// The mean of `terms_of(row)(part)` along each of `count` rows.
template <class TermsOf>
[[gnu::always_inline]] inline Vector means_along(int64_t count, int64_t length,
                                                 const TermsOf& terms_of) {
  using Doubles [[gnu::vector_size(kLanes * sizeof(double))]] = double;
  Doubles sums{};
  for (int64_t first = 0; first < length; first += kSummedBlock) {
    std::array<Vector, kLanes> blocks;
    for (int64_t row = 0; row < kLanes; ++row)
      blocks[row] = row < count ? sum_block(first, length, terms_of(row)) : Vector{};
    sums += __builtin_convertvector(sum_each(blocks), Doubles);
  }
  return __builtin_convertvector(sums, Vector) / static_cast<float>(length);
}

}  // namespace

void layer_norm(const FloatCall& call) {
  const int64_t rows = call.results[1].size();
  const int64_t length = call.operands[1].size();
  const int64_t group = rows_in_group(length);
  const auto centres = encoding::decode<bool>(call.parameters);
  const auto [input, weight, bias, epsilon] = call.inputs<4>();
  const auto [output, means, inverse_stds] = call.outputs<3>();
  call.for_each_row(parts(rows, group), group * length, [&](int64_t index) {
    const int64_t first = index * group;
    const int64_t count = std::min(group, rows - first);
    const auto x = [&](int64_t row) { return input + ((first + row) * length); };
    const auto y = [&](int64_t row) { return output + ((first + row) * length); };
    // From the first element, so that the mean of equal numbers is that number. Then again, since
    // that element may be far from the rest.
    Vector mean{};
    for (int64_t row = 0; centres && row < count; ++row) mean[row] = *x(row);
    for (int pass = 0; centres && pass < 2; ++pass) {
      const Vector origin = mean > -kInfinity && mean < kInfinity ? mean : 0;
      const Vector offset = means_along(count, length, [&](int64_t row) {
        return [from = x(row), own = origin[row]](auto part) { return part.get(from) - own; };
      });
      mean = origin + offset;
    }
    const Vector variance = means_along(count, length, [&](int64_t row) {
      return [from = x(row), own = mean[row], next = x(row + group), to = y(row)](auto part) {
        // Memory would be idle during this pass.
        __builtin_prefetch(next + part.offset, 0, 2);
        __builtin_prefetch(to + part.offset, 1);
        const Vector centred = part.get(from) - own;
        return centred * centred;
      };
    });
    for (int64_t row = 0; row < count; ++row) {
      const float own = mean[row];
      const float inverse_std = 1 / std::sqrt(variance[row] + *epsilon);
      means[first + row] = own;
      inverse_stds[first + row] = inverse_std;
      along(length, [=, from = x(row), to = y(row)](auto part) {
        part.put(to, ((part.get(from) - own) * inverse_std * part.get(weight)) + part.get(bias));
      });
    }
  });
}

void layer_norm_backward(const FloatCall& call) {
  // Blocks of rows sum their share of the parameters' gradients apart, whatever the threads.
  constexpr int64_t kBlock = 128;
  const int64_t rows = call.operands[2].size();
  const int64_t length = call.operands[4].size();
  const int64_t group = rows_in_group(length);
  const auto centres = encoding::decode<bool>(call.parameters);
  const auto [grads, input, means, inverse_stds, weight] = call.inputs<5>();
  const auto [output, of_weight, of_bias] = call.outputs<3>();
  const bool has_shares = rows > kBlock;
  std::vector<float> weight_shares(has_shares ? parts(rows, kBlock) * length : 0);
  std::vector<float> bias_shares(weight_shares.size());
  if (!has_shares) {
    for (float* const sums : {of_weight, of_bias}) std::fill_n(sums, length, 0);
  }
  call.for_each(parts(rows, kBlock), call.task_count(rows * length) > 1, [&](int64_t block) {
    float* const grad_weight = has_shares ? &weight_shares[block * length] : of_weight;
    float* const grad_bias = has_shares ? &bias_shares[block * length] : of_bias;
    const int64_t end = std::min(rows, (block + 1) * kBlock);
    for (int64_t first = block * kBlock; first < end; first += group) {
      const int64_t count = std::min(group, end - first);
      const auto slopes = [&](int64_t row) {
        return [from = grads + ((first + row) * length)](auto part) { return part.get(from); };
      };
      const auto weighted = [&](int64_t row) {
        return [weight, slope = slopes(row)](auto part) { return slope(part) * part.get(weight); };
      };
      const auto standardised = [&](int64_t row) {
        return [from = input + ((first + row) * length), mean = means[first + row],
                inverse_std = inverse_stds[first + row]](auto part) {
          return (part.get(from) - mean) * inverse_std;
        };
      };
      const Vector tilts = means_along(count, length, [&](int64_t row) {
        return [g = weighted(row), z = standardised(row)](auto part) { return g(part) * z(part); };
      });
      const Vector shifts = centres ? means_along(count, length, weighted) : Vector{};
      for (int64_t row = 0; row < count; ++row) {
        const float shift = shifts[row];
        const float tilt = tilts[row];
        const float inverse_std = inverse_stds[first + row];
        float* const y = output + ((first + row) * length);
        const int64_t next = (first + row + group) * length;
        along(length, [=, slope_of = slopes(row), z_of = standardised(row)](auto part) {
          __builtin_prefetch(grads + next + part.offset, 0, 2);
          __builtin_prefetch(input + next + part.offset, 0, 2);
          const Vector slope = slope_of(part);
          const Vector z = z_of(part);
          part.put(y, ((slope * part.get(weight)) - shift - (z * tilt)) * inverse_std);
          part.put(grad_weight, part.get(grad_weight) + (slope * z));
          part.put(grad_bias, part.get(grad_bias) + slope);
        });
      }
    }
  });
  if (!has_shares) return;
  add_up(weight_shares, std::span(of_weight, length));
  add_up(bias_shares, std::span(of_bias, length));
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
