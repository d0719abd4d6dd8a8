// The kernels of one instruction set. ../vectorised.h says what each takes and returns.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/kernels/vectorised.h"
#include "encoding/words.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {

// About how many terms of a product take as long as an element of a simple pass over memory.
inline constexpr int64_t kTermsPerElement = 16;

// A call whose arrays are f32, unless another kind of element is asked for.
struct FloatCall : Call {
  template <class Element = float>
  const Element* in(size_t index) const {
    return reinterpret_cast<Element*>(operands[index].data);
  }
  template <class Element = float>
  Element* out(size_t index) const {
    return reinterpret_cast<Element*>(results[index].data);
  }
  // All of them, for a structured binding to name.
  template <size_t kCount>
  std::array<const float*, kCount> inputs() const {
    return data_of<const float, kCount>(operands);
  }
  template <size_t kCount>
  std::array<float*, kCount> outputs() const {
    return data_of<float, kCount>(results);
  }

  // How many tasks to split work on that many elements into.
  int64_t task_count(int64_t elements) const {
    const int64_t worthwhile = elements / caller.grain();
    const int64_t threads = worthwhile > 1 ? caller.thread_count() : 1;
    return threads > 1 ? std::min(worthwhile, 2 * threads) : 1;
  }

  // For work that is cut into one part for each.
  int64_t thread_count(int64_t elements) const {
    const int64_t tasks = task_count(elements);
    return tasks > 1 ? std::min(tasks, caller.thread_count()) : 1;
  }

  template <class Task>
  void for_each(int64_t count, bool in_parallel, const Task& task) const {
    run(count, in_parallel, std::cref(task));
  }

  template <class Visit>
  void for_each_row(int64_t rows, int64_t length, const Visit& visit) const {
    const int64_t tasks = task_count(rows * length);
    for_each(tasks, tasks > 1, [&](int64_t task) {
      for (int64_t row = rows * task / tasks; row < rows * (task + 1) / tasks; ++row) visit(row);
    });
  }

 private:
  // Not inline, since two copies of a task might fuse different products and sums.
  void run(int64_t count, bool in_parallel, const std::function<void(int64_t)>& task) const;

  template <class Number, size_t kCount>
  static std::array<Number*, kCount> data_of(std::span<const Array> arrays) {
    if (arrays.size() != kCount) throw std::logic_error("a kernel got the wrong number of arrays");
    std::array<Number*, kCount> data;
    for (size_t i = 0; i < kCount; ++i) data[i] = reinterpret_cast<Number*>(arrays[i].data);
    return data;
  }
};

void matmul(const FloatCall& call);
void add_matmul(const FloatCall& call);
void thin_matmul(const FloatCall& call);
void matmul_bfloat16(const FloatCall& call);
void grouped_matmul(const FloatCall& call);
void sum(const FloatCall& call);
void uniform(const FloatCall& call);
void convolution(const FloatCall& call);
void convolution_input_gradient(const FloatCall& call);
void convolution_weight_gradient(const FloatCall& call);
void convolution_bfloat16(const FloatCall& call);
void convolution_input_gradient_bfloat16(const FloatCall& call);
void convolution_weight_gradient_bfloat16(const FloatCall& call);
void depthwise(const FloatCall& call);
void depthwise_input_gradient(const FloatCall& call);
void depthwise_weight_gradient(const FloatCall& call);
void narrow_groups(const FloatCall& call);
void narrow_groups_input_gradient(const FloatCall& call);
void narrow_groups_weight_gradient(const FloatCall& call);
void wide_groups(const FloatCall& call);
void wide_groups_input_gradient(const FloatCall& call);
void wide_groups_weight_gradient(const FloatCall& call);
void max_pool(const FloatCall& call);
void max_pool_backward(const FloatCall& call);
void resample(const FloatCall& call);
void attention(const FloatCall& call);
void attention_backward(const FloatCall& call);
void layer_norm(const FloatCall& call);
void layer_norm_backward(const FloatCall& call);
void channel_moments(const FloatCall& call);
void channel_gradient_sums(const FloatCall& call);
void softmax(const FloatCall& call);
void softmax_backward(const FloatCall& call);
void top_k(const FloatCall& call);
void lstm(const FloatCall& call);
void lstm_backward(const FloatCall& call);
void gru(const FloatCall& call);
void gru_backward(const FloatCall& call);
void rnn(const FloatCall& call);
void rnn_backward(const FloatCall& call);
void adam(const FloatCall& call);
void sgd(const FloatCall& call);

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
