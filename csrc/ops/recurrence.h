// The kinds of recurrent layer.
#pragma once

#include <cstdint>

namespace lockstep::ops {

enum class Recurrence : uint8_t { kLstm, kGru, kTanh, kRelu };

// Those of `nn.RNN`, whose gate is the hidden state.
constexpr bool has_one_gate(Recurrence kind) {
  return kind == Recurrence::kTanh || kind == Recurrence::kRelu;
}

constexpr int64_t gate_count(Recurrence kind) {
  if (has_one_gate(kind)) return 1;
  return kind == Recurrence::kLstm ? 4 : 3;
}

}  // namespace lockstep::ops
