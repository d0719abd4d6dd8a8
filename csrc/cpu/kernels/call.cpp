#include "cpu/kernels/call.h"

namespace lockstep::cpu::kernels {

int64_t Array::size() const { return graph::product(dims); }

std::span<std::byte> Array::bytes() const {
  return {data, static_cast<size_t>(size() * byte_size(dtype))};
}

}  // namespace lockstep::cpu::kernels
