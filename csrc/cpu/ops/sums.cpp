// Autograd gives each slice of a tensor a gradient of the whole size, which is zeros but for one
// window, and adds those up. A few large windows that touch are joined instead, and
// evaluator/window_sums.h serves many small ones.

#include "cpu/ops/patterns.h"
#include "cpu/ops/registry.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kFewestElements = 1 << 15;

Value add(const Value& a, const Value& b) {
  if (a.size() < kFewestElements || a.shape() != b.shape() || !is_float(a.dtype())) return {};
  std::optional<WindowInZeros> first = as_window_in_zeros(a);
  std::optional<WindowInZeros> second = first ? as_window_in_zeros(b) : std::nullopt;
  if (!first || !second || first->dim != second->dim) return {};
  if (second->start < first->start) std::swap(first, second);
  if (first->end != second->start) return {};
  // The zeros would have turned -0 into 0. XLA would drop the sum with a constant.
  const Value zero = graph::scalar(a.dtype(), 0);
  Values parts;
  for (const Values* each : {&first->parts, &second->parts}) {
    for (const Value& part : *each) parts.push_back(part + zero);
  }
  Values starts(a.rank(), graph::integer_constant(DType::kI64, 0));
  starts[first->dim] = graph::index_scalar(first->start);
  return dynamic_update_slice(graph::zeros(a.shape()), concatenate(parts, first->dim), starts);
}

}  // namespace

void specialise_sums(KernelPlatform& platform) { platform.specialise(hooks::add, add); }

}  // namespace lockstep::cpu
