// Pinned memory where PyTorch has no accelerator of its own to ask for it. An upload copies its
// source before it returns, so ordinary memory serves, and only has to say that it is pinned.

#include "tensor/pinned.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_pin_memory_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_native.h>
#include <ATen/ops/empty_strided_native.h>
#include <ATen/ops/is_pinned_native.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

namespace lockstep::tensor {
namespace {

using at::Tensor;
using std::optional;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::CPU);

void free_pinned(void* data) { c10::free_cpu(data); }

class Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, &free_pinned, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

Allocator allocator;

bool is_ours_to_pin(optional<bool> pinned) {
  if (!pinned.value_or(false)) return false;
  const optional<c10::DeviceType> own = at::getAccelerator();
  return !own || !at::globalContext().getAcceleratorHooksInterface(own).isAvailable();
}

Tensor empty(at::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout> layout,
             optional<at::Device> device, optional<bool> pinned,
             optional<at::MemoryFormat> format) {
  if (!is_ours_to_pin(pinned))
    return at::native::empty_cpu(sizes, dtype, layout, device, pinned, format);
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout> layout, optional<at::Device> device,
                     optional<bool> pinned) {
  if (!is_ours_to_pin(pinned))
    return at::native::empty_strided_cpu(sizes, strides, dtype, layout, device, pinned);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys,
                                           c10::dtype_or_default(dtype));
}

Tensor pin(const Tensor& self, optional<at::Device> device) {
  if (device && device->is_xla()) device.reset();
  if (!is_ours_to_pin(true)) return at::native::_pin_memory(self, device);
  const Tensor pinned = at::empty_like(self, self.options().pinned_memory(true));
  return pinned.copy_(self);
}

bool is_pinned(const Tensor& self, optional<at::Device> device) {
  if (device && device->is_xla()) device.reset();
  return self.storage().data_ptr().get_deleter() == &free_pinned ||
         at::native::is_pinned(self, device);
}

class Silence final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace

void offer_pinned_memory() {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  // The dispatcher would warn that the first two replace kernels.
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quietly(&silence);
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("_pin_memory", TORCH_FN(pin));
  library.impl("is_pinned", TORCH_FN(is_pinned));
}

}  // namespace lockstep::tensor
