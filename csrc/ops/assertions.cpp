// Ops that test tensors' contents.

#include <ATen/ops/all.h>
#include <ATen/ops/eq.h>

#include <set>

#include "ops/lowering.h"

namespace lockstep::ops {
namespace {

// A node's name must have static storage. Messages are literals in the rules, so they are few.
const char* interned(std::string_view message) {
  static std::mutex mutex;
  static auto& messages = *new std::set<std::string>;
  const std::scoped_lock lock(mutex);
  return messages.emplace(message).first->c_str();
}

Tensor check(const Tensor& self, const Tensor& condition, std::string_view message) {
  Tensor result = self.clone();
  tensor::write(result, check_that(tensor::read(self), tensor::read(condition), interned(message)));
  return result;
}

// Only the answer is read, instead of both tensors.
bool equal(const Tensor& self, const Tensor& other) {
  TORCH_CHECK(self.device() == other.device(),
              "equal: Expected all tensors to be on the same device, but got ",
              tensor::describe(self), " and ", tensor::describe(other));
  return self.sizes() == other.sizes() && at::all(at::eq(self, other)).item<bool>();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, m) {
  m.def("check(Tensor self, Tensor condition, str message) -> Tensor",
        torch::dispatch(c10::DispatchKey::XLA, TORCH_FN(check)));
}

TORCH_LIBRARY_IMPL(aten, XLA, m) { m.impl("equal", TORCH_FN(equal)); }

}  // namespace lockstep::ops
