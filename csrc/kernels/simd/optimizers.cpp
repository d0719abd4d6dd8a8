// One pass over all of an optimizer's tensors.

#include <array>
#include <vector>

#include "kernels/simd/entries.h"

namespace lockstep::kernels::LOCKSTEP_ISA {
namespace {

// Calls `update` with the length of a stretch of a parameter, where its gradient starts, and where
// the parameter and each of its `states` start.
template <class Update>
void for_each_stretch(const Call& call, size_t states, const Update& update) {
  constexpr int64_t kStretch = 1 << 16;
  const size_t count = call.result_count() / (1 + states);
  std::vector<std::pair<size_t, int64_t>> starts;
  int64_t elements = 0;
  for (size_t i = 0; i < count; ++i) {
    const int64_t size = call.result(i).size();
    for (int64_t first = 0; first < size; first += kStretch) starts.emplace_back(i, first);
    elements += size;
  }
  call.for_each(std::ssize(starts), call.task_count(elements) > 1, [&](int64_t task) {
    const auto [index, first] = starts[task];
    std::array<float*, 3> updated{};
    for (size_t i = 0; i <= states; ++i) updated[i] = call.out((i * count) + index) + first;
    update(std::min(kStretch, call.result(index).size() - first),
           call.in(call.result_count() + index) + first, updated);
  });
}

template <size_t kCount>
std::array<float, kCount> trailing_numbers(const Call& call) {
  std::array<float, kCount> numbers{};
  for (size_t i = 0; i < kCount; ++i) numbers[i] = *call.in(call.operand_count() - kCount + i);
  return numbers;
}

}  // namespace

void adam(const Call& call) {
  const auto numbers = trailing_numbers<9>(call);
  for_each_stretch(call, 2, [&](int64_t length, const float* grads, std::array<float*, 3> state) {
    const auto [sign, decay, kept, mean_share, beta2, power_share, rate, correction, epsilon] =
        numbers;
    for (int64_t i = 0; i < length; ++i) {
      const float parameter = state[0][i];
      const float grad = decay == 0 ? sign * grads[i] : (sign * grads[i]) + (decay * parameter);
      const float mean = state[1][i] + ((grad - state[1][i]) * mean_share);
      const float power = (state[2][i] * beta2) + (power_share * grad * grad);
      state[0][i] =
          (parameter * kept) - (rate * mean / ((__builtin_sqrtf(power) / correction) + epsilon));
      state[1][i] = mean;
      state[2][i] = power;
    }
  });
}

void sgd(const Call& call) {
  const bool has_momentum = call.parameters()[0] != 0;
  const bool is_nesterov = call.parameters()[1] != 0;
  const auto numbers = trailing_numbers<6>(call);
  for_each_stretch(
      call, has_momentum ? 1 : 0,
      [&](int64_t length, const float* grads, std::array<float*, 3> state) {
        const auto [sign, decay, rate, momentum, share, is_first] = numbers;
        for (int64_t i = 0; i < length; ++i) {
          const float parameter = state[0][i];
          float grad = decay == 0 ? sign * grads[i] : (sign * grads[i]) + (decay * parameter);
          if (has_momentum) {
            const float velocity = is_first != 0 ? grad : (state[1][i] * momentum) + (grad * share);
            state[1][i] = velocity;
            grad = is_nesterov ? grad + (momentum * velocity) : velocity;
          }
          state[0][i] = parameter - (rate * grad);
        }
      });
}

}  // namespace lockstep::kernels::LOCKSTEP_ISA
