// The kernels of one instruction set. kernels/vectorised.h says what each takes and returns.
#pragma once

#include <algorithm>

#include "pjrt/ffi.h"

namespace lockstep::kernels::LOCKSTEP_ISA {

// About how many terms of a product take as long as an element of a simple pass over memory.
inline constexpr int64_t kTermsPerElement = 16;

class Call : public pjrt::HostCall {
 public:
  explicit Call(const pjrt::HostCall& call) : HostCall(call) {}

  const float* in(size_t index) const { return reinterpret_cast<float*>(operand(index).data); }
  float* out(size_t index) const { return reinterpret_cast<float*>(result(index).data); }

  // How many tasks to split work on that many elements into. Each outlasts the waking of a thread.
  int64_t task_count(int64_t elements) const {
    const int64_t worthwhile = elements >> 16;
    const int64_t threads = worthwhile > 1 ? thread_count() : 1;
    return threads > 1 ? std::min(worthwhile, 2 * threads) : 1;
  }

  template <class Task>
  void for_each(int64_t count, bool in_parallel, const Task& task) const {
    if (in_parallel) {
      parallel_for(count, task);
    } else {
      for (int64_t index = 0; index < count; ++index) task(index);
    }
  }

  template <class Visit>
  void for_each_row(int64_t rows, int64_t length, const Visit& visit) const {
    const int64_t tasks = task_count(rows * length);
    for_each(tasks, tasks > 1, [&](int64_t task) {
      for (int64_t row = rows * task / tasks; row < rows * (task + 1) / tasks; ++row) visit(row);
    });
  }
};

void matmul(const Call& call);
void sum(const Call& call);
void convolution(const Call& call);
void convolution_input_gradient(const Call& call);
void convolution_weight_gradient(const Call& call);
void attention(const Call& call);
void attention_backward(const Call& call);
void layer_norm(const Call& call);
void layer_norm_backward(const Call& call);
void softmax(const Call& call);
void softmax_backward(const Call& call);
void lstm(const Call& call);
void lstm_backward(const Call& call);
void gru(const Call& call);
void gru_backward(const Call& call);
void adam(const Call& call);
void sgd(const Call& call);

}  // namespace lockstep::kernels::LOCKSTEP_ISA
