// Uniform numbers in one pass, where the portable code takes a dozen on 64 bits. This is for the
// evaluator: cpu/xla/tuning.cpp turns the call back into those.

#include "cpu/ops/registry.h"
#include "tensor/generator.h"

namespace lockstep::cpu {
namespace {

Value uniform(graph::IntSpan dims, const optional<at::Generator>& generator) {
  // A program that calls no kernel can run on the caller's thread.
  constexpr int64_t kFewest = 1024;
  const graph::Shape shape(DType::kF32, dims);
  if (shape.size() < kFewest) return {};
  return graph::custom_call(kernels::kUniform,
                            {tensor::reserve_random_bits(shape.size(), generator)}, {&shape, 1})[0];
}

}  // namespace

void specialise_random(KernelPlatform& platform) { platform.specialise(hooks::uniform, uniform); }

}  // namespace lockstep::cpu
