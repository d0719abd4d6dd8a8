#include "ops/precision.h"

#include <ATen/Context.h>

namespace lockstep::ops {
namespace {

using graph::Precision;

std::atomic<std::optional<Precision>> overriding;

}  // namespace

Precision precision_of(Product kind, graph::DType factors) {
  // That holds all the bits of a 16-bit float.
  if (math_type(factors) != factors) return Precision::kHigh;
  if (factors != graph::DType::kF32 || at::NoTF32Guard::should_disable_tf32())
    return Precision::kFull;
  if (const std::optional<Precision> chosen = overriding) return *chosen;
  constexpr std::array kSwitches{at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN};
  const at::Float32Precision allowed = at::globalContext().float32Precision(
      at::Float32Backend::CUDA, kSwitches.at(static_cast<size_t>(kind)));
  return allowed == at::Float32Precision::TF32 ? Precision::kHigh : Precision::kFull;
}

void override_precision(std::optional<Precision> precision) { overriding = precision; }

}  // namespace lockstep::ops
