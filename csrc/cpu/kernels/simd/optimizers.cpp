// One pass over all of an optimizer's tensors.

#include <array>
#include <vector>

#include "cpu/kernels/denormals.h"
#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/numbers.h"
#include "cpu/kernels/simd/vector.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// The last operands, as they are for parameter `index`.
template <size_t kCount>
std::array<float, kCount> numbers_for(const FloatCall& call, size_t index) {
  std::array<float, kCount> numbers{};
  for (size_t i = 0; i < kCount; ++i) {
    const size_t place = call.operands.size() - kCount + i;
    numbers[i] = call.in(place)[call.operands[place].dims.empty() ? 0 : index];
  }
  return numbers;
}

// As a multiplication of its own would, which keeps denormals.
template <class Element>
void scale(const Element* from, float factor, int64_t length, float* to) {
  const DenormalsScope scope(Denormals::kKept);
#pragma omp simd
  for (int64_t i = 0; i < length; ++i) to[i] = widened(from[i]) * factor;
}

// Calls `update` with the length of a stretch of a parameter, where its gradient starts, where the
// parameter and each of its states start, and its numbers. `lists` counts the parameter and those.
template <size_t kNumbers, class Update>
void for_each_stretch(const FloatCall& call, size_t lists, const Update& update) {
  constexpr int64_t kShare = 1 << 16;
  const size_t count = (call.operands.size() - kNumbers) / (lists + 1);
  const size_t first_grad = lists * count;
  const bool scales = call.results.size() > first_grad;
  // So short that the gradients and the states are fetched side by side.
  const int64_t stretch = scales ? 256 : kShare;
  std::vector<std::pair<size_t, int64_t>> starts;
  int64_t elements = 0;
  for (size_t i = 0; i < count; ++i) {
    const int64_t size = call.results[i].size();
    for (int64_t first = 0; first < size; first += kShare) starts.emplace_back(i, first);
    elements += size;
  }
  call.for_each(std::ssize(starts), call.task_count(elements) > 1, [&](int64_t task) {
    const auto [index, start] = starts[task];
    const int64_t end = std::min(start + kShare, call.results[index].size());
    const auto numbers = numbers_for<kNumbers>(call, index);
    const Array& given = call.operands[first_grad + index];
    for (int64_t first = start; first < end; first += stretch) {
      const int64_t length = std::min(stretch, end - first);
      const float* grads = call.in(first_grad + index) + first;
      if (scales) {
        float* const scaled = call.out(first_grad + index) + first;
        const float factor = *call.in(first_grad + count);
        given.dtype == graph::DType::kBF16
            ? scale(reinterpret_cast<const BFloat16*>(given.data) + first, factor, length, scaled)
            : scale(grads, factor, length, scaled);
        grads = scaled;
      }
      std::array<float*, 3> updated{};
      for (size_t i = 0; i < lists; ++i) updated[i] = call.out((i * count) + index) + first;
      update(length, grads, updated, numbers);
    }
  });
}

}  // namespace

void adam(const FloatCall& call) {
  for_each_stretch<9>(
      call, kListsAdamUpdates,
      [](int64_t length, const float* grads, std::array<float*, 3> state, auto numbers) {
        const auto [sign, decay, kept, mean_share, beta2, square_share, rate, correction, epsilon] =
            numbers;
        for (int64_t i = 0; i < length; ++i) {
          const float parameter = state[0][i];
          const float grad = decay == 0 ? sign * grads[i] : (sign * grads[i]) + (decay * parameter);
          const float exp_avg = state[1][i] + ((grad - state[1][i]) * mean_share);
          const float exp_avg_sq = (state[2][i] * beta2) + (square_share * grad * grad);
          state[0][i] = (parameter * kept) -
                        (rate * exp_avg / ((__builtin_sqrtf(exp_avg_sq) / correction) + epsilon));
          state[1][i] = exp_avg;
          state[2][i] = exp_avg_sq;
        }
      });
}

void sgd(const FloatCall& call) {
  const auto given = encoding::decode<SgdParameters>(call.parameters);
  const bool has_momentum = given.has_momentum;
  const bool is_nesterov = given.is_nesterov;
  for_each_stretch<6>(
      call, given.updated_lists(),
      [&](int64_t length, const float* grads, std::array<float*, 3> state, auto numbers) {
        const auto [sign, decay, rate, momentum, share, is_first] = numbers;
        along(length, [&](auto part) {
          const Vector parameter = part.get(state[0]);
          Vector grad = sign * part.get(grads);
          if (decay != 0) grad += decay * parameter;
          if (has_momentum) {
            const Vector velocity =
                is_first != 0 ? grad : (part.get(state[1]) * momentum) + (grad * share);
            part.put(state[1], velocity);
            grad = is_nesterov ? grad + (momentum * velocity) : velocity;
          }
          part.put(state[0], parameter - (rate * grad));
        });
      });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
