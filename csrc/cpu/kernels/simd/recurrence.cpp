// The steps of a recurrent layer. Each task takes some samples through the whole sequence.
#include "cpu/kernels/simd/entries.h"
#include "cpu/kernels/simd/matmul.h"

namespace lockstep::cpu::kernels::LOCKSTEP_ISA {
namespace {

// Some of a batch's samples. A row is one of them at one step.
struct Samples {
  // The first row at `step`, in an array with `gates` blocks of features in each.
  template <class Number>
  Number* at(Number* sequence, int64_t step, int64_t gates = 1) const {
    return sequence + (((step * batch) + first) * gates * width);
  }
  const float* before(const float* sequence, int64_t step, const float* start) const {
    return step > 0 ? at(sequence, step - 1) : at(start, 0);
  }

  void add_product(const float* rows, float* sums) const { weight.add_product(rows, count, sums); }

  // `visit` gets each part of each row, and a function that gives that part of one of its gates.
  template <class Visit>
  void for_each_part(int64_t gates, const Visit& visit) const {
    for (int64_t row = 0; row < count; ++row) {
      along(width, [&](auto part) {
        const auto moved = [part](int64_t distance) {
          auto other = part;
          other.offset += distance;
          return other;
        };
        visit(moved(row * width),
              [=, this](int64_t gate) { return moved(((row * gates) + gate) * width); });
      });
    }
  }

  const RepeatedFactor& weight;
  int64_t steps, batch, width, first, count;
};

// The recurrent weight is every call's second operand.
template <class Run>
void for_each_share(const FloatCall& call, const Array& hiddens, const Run& run) {
  const int64_t steps = hiddens.dims[0];
  const int64_t batch = hiddens.dims[1];
  const int64_t width = hiddens.dims[2];
  // Every task reads the whole weight at every step, so more than one a thread would be waste.
  const int64_t wanted = parts(call.task_count(hiddens.size() * width * 4 / kTermsPerElement), 2);
  const int64_t share = round_up(parts(batch, wanted), kTileRows);
  const graph::IntSpan dims = call.operands[1].dims;
  const RepeatedFactor weight({call.in(1), dims[1]}, {share, dims[0], dims[1]}, steps);
  call.for_each(parts(batch, share), share < batch, [&](int64_t task) {
    run(Samples{weight, steps, batch, width, task * share,
                std::min(share, batch - (task * share))});
  });
}

}  // namespace

void lstm(const FloatCall& call) {
  const auto [input_share, weight, first_hidden, first_cell] = call.inputs<4>();
  const auto [all_gates, hiddens, cells] = call.outputs<3>();
  for_each_share(call, call.results[1], [&](const Samples& samples) {
    for (int64_t step = 0; step < samples.steps; ++step) {
      float* const gates = samples.at(all_gates, step, 4);
      float* const hidden = samples.at(hiddens, step);
      float* const cell = samples.at(cells, step);
      const float* const old_cell = samples.before(cells, step, first_cell);
      samples.add_product(samples.before(hiddens, step, first_hidden), gates);
      samples.for_each_part(4, [&](auto part, auto gate) {
        std::array<Vector, 4> opened;
        for (int64_t i = 0; i < 4; ++i) {
          opened[i] = i == 2 ? tanh(gate(i).get(gates)) : sigmoid(gate(i).get(gates));
          gate(i).put(gates, opened[i]);
        }
        const auto [input, forget, candidate, output] = opened;
        const Vector kept = (forget * part.get(old_cell)) + (input * candidate);
        part.put(cell, kept);
        part.put(hidden, output * tanh(kept));
      });
    }
  });
}

void lstm_backward(const FloatCall& call) {
  const auto [grads, weight, all_gates, cells, first_cell, of_last_cell] = call.inputs<6>();
  const auto [all_slopes, of_first_hidden, of_first_cell] = call.outputs<3>();
  for_each_share(call, call.operands[0], [&](const Samples& samples) {
    float* const grad_hidden = samples.at(of_first_hidden, 0);
    float* const grad_cell = samples.at(of_first_cell, 0);
    std::fill_n(grad_hidden, samples.count * samples.width, 0);
    std::copy_n(samples.at(of_last_cell, 0), samples.count * samples.width, grad_cell);
    for (int64_t step = samples.steps - 1; step >= 0; --step) {
      const float* const grad = samples.at(grads, step);
      const float* const gates = samples.at(all_gates, step, 4);
      const float* const cell = samples.at(cells, step);
      const float* const old_cell = samples.before(cells, step, first_cell);
      float* const slopes = samples.at(all_slopes, step, 4);
      samples.for_each_part(4, [&](auto part, auto gate) {
        const Vector input = gate(0).get(gates);
        const Vector forget = gate(1).get(gates);
        const Vector candidate = gate(2).get(gates);
        const Vector output = gate(3).get(gates);
        const Vector shown = tanh(part.get(cell));
        const Vector of_hidden = part.get(grad) + part.get(grad_hidden);
        const Vector of_cell = part.get(grad_cell) + (of_hidden * output * (1 - (shown * shown)));
        gate(0).put(slopes, of_cell * candidate * input * (1 - input));
        gate(1).put(slopes, of_cell * part.get(old_cell) * forget * (1 - forget));
        gate(2).put(slopes, of_cell * input * (1 - (candidate * candidate)));
        gate(3).put(slopes, of_hidden * shown * output * (1 - output));
        part.put(grad_cell, of_cell * forget);
        part.put(grad_hidden, Vector{});
      });
      samples.add_product(slopes, grad_hidden);
    }
  });
}

void gru(const FloatCall& call) {
  const auto [input_share, weight, first_hidden, bias] = call.inputs<4>();
  const auto [all_gates, hiddens, all_recalled] = call.outputs<3>();
  for_each_share(call, call.results[1], [&](const Samples& samples) {
    const int64_t length = 3 * samples.width;
    thread_local Scratch scratch;
    float* const fed_back = scratch.take(samples.count * length);
    for (int64_t step = 0; step < samples.steps; ++step) {
      float* const gates = samples.at(all_gates, step, 3);
      float* const hidden = samples.at(hiddens, step);
      float* const recalled = samples.at(all_recalled, step);
      const float* const old_hidden = samples.before(hiddens, step, first_hidden);
      for (int64_t row = 0; row < samples.count; ++row)
        std::copy_n(bias, length, fed_back + (row * length));
      samples.add_product(old_hidden, fed_back);
      samples.for_each_part(3, [&](auto part, auto gate) {
        const Vector reset = sigmoid(gate(0).get(gates) + gate(0).get(fed_back));
        const Vector update = sigmoid(gate(1).get(gates) + gate(1).get(fed_back));
        const Vector candidate = tanh(gate(2).get(gates) + (reset * gate(2).get(fed_back)));
        gate(0).put(gates, reset);
        gate(1).put(gates, update);
        gate(2).put(gates, candidate);
        part.put(recalled, gate(2).get(fed_back));
        part.put(hidden, candidate + (update * (part.get(old_hidden) - candidate)));
      });
    }
  });
}

void gru_backward(const FloatCall& call) {
  const auto [grads, weight, all_gates, all_recalled, old_hiddens] = call.inputs<5>();
  const auto [all_slopes, of_first_hidden, all_fed_back] = call.outputs<3>();
  for_each_share(call, call.operands[0], [&](const Samples& samples) {
    float* const grad_hidden = samples.at(of_first_hidden, 0);
    std::fill_n(grad_hidden, samples.count * samples.width, 0);
    for (int64_t step = samples.steps - 1; step >= 0; --step) {
      const float* const grad = samples.at(grads, step);
      const float* const gates = samples.at(all_gates, step, 3);
      const float* const recalled = samples.at(all_recalled, step);
      const float* const old_hidden = samples.at(old_hiddens, step);
      float* const slopes = samples.at(all_slopes, step, 3);
      float* const fed_back = samples.at(all_fed_back, step, 3);
      samples.for_each_part(3, [&](auto part, auto gate) {
        const Vector reset = gate(0).get(gates);
        const Vector update = gate(1).get(gates);
        const Vector candidate = gate(2).get(gates);
        const Vector of_hidden = part.get(grad) + part.get(grad_hidden);
        const Vector of_candidate = of_hidden * (1 - update) * (1 - (candidate * candidate));
        const std::array of_gates{
            of_candidate * part.get(recalled) * reset * (1 - reset),
            of_hidden * (part.get(old_hidden) - candidate) * update * (1 - update), of_candidate};
        for (int64_t i = 0; i < 3; ++i) {
          gate(i).put(slopes, of_gates[i]);
          gate(i).put(fed_back, i == 2 ? of_candidate * reset : of_gates[i]);
        }
        part.put(grad_hidden, of_hidden * update);
      });
      samples.add_product(fed_back, grad_hidden);
    }
  });
}

void rnn(const FloatCall& call) {
  const auto [input_share, weight, first_hidden] = call.inputs<3>();
  const bool rectifies = encoding::decode<RnnParameters>(call.parameters).rectifies;
  for_each_share(call, call.results[0], [&](const Samples& samples) {
    for (int64_t step = 0; step < samples.steps; ++step) {
      float* const hidden = samples.at(call.out(0), step);
      samples.add_product(samples.before(call.out(0), step, first_hidden), hidden);
      samples.for_each_part(1, [&](auto part, auto /*gate*/) {
        const Vector sum = part.get(hidden);
        part.put(hidden, rectifies ? (sum < 0 ? Vector{} : sum) : tanh(sum));
      });
    }
  });
}

void rnn_backward(const FloatCall& call) {
  const auto [grads, weight, hiddens] = call.inputs<3>();
  const auto [all_slopes, of_first_hidden] = call.outputs<2>();
  const bool rectifies = encoding::decode<RnnParameters>(call.parameters).rectifies;
  for_each_share(call, call.operands[0], [&](const Samples& samples) {
    float* const grad_hidden = samples.at(of_first_hidden, 0);
    std::fill_n(grad_hidden, samples.count * samples.width, 0);
    for (int64_t step = samples.steps - 1; step >= 0; --step) {
      float* const slopes = samples.at(all_slopes, step);
      samples.for_each_part(1, [&](auto part, auto /*gate*/) {
        const Vector hidden = part.get(samples.at(hiddens, step));
        const Vector grad = part.get(samples.at(grads, step)) + part.get(grad_hidden);
        part.put(slopes,
                 rectifies ? (hidden <= 0 ? Vector{} : grad) : grad * (1 - (hidden * hidden)));
        part.put(grad_hidden, Vector{});
      });
      samples.add_product(slopes, grad_hidden);
    }
  });
}

}  // namespace lockstep::cpu::kernels::LOCKSTEP_ISA
