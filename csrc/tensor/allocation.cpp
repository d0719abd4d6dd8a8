#include "tensor/allocation.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like_native.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <torch/library.h>

#include "runtime/process.h"
#include "tensor/values.h"

namespace lockstep::tensor {
namespace {

using at::Tensor;
using std::optional;
using SharedStorage = std::shared_ptr<Storage>;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::XLA);

void delete_storage(void* context) { delete static_cast<SharedStorage*>(context); }

// Clients such as safetensors compare data_ptr ranges to find shared memory, so each storage has
// a range of its own. No page can be mapped there: dereferencing crashes rather than corrupts.
c10::DataPtr make_data_ptr(SharedStorage storage, size_t bytes, c10::Device device) {
  constexpr uint64_t kFirstAddress = uint64_t{1} << 60;
  constexpr uint64_t kAlignment = 64;
  static std::atomic<uint64_t> next{0};
  const uint64_t offset = next.fetch_add(((bytes / kAlignment) + 1) * kAlignment) % kFirstAddress;
  return {std::bit_cast<void*>(kFirstAddress + offset), new SharedStorage(std::move(storage)),
          &delete_storage, device};
}

class Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    // A bad setting is reported here, at the line that first asks for a tensor. So is a hopeless
    // size, which would otherwise fail a whole program and all else that it computes.
    const runtime::Platform& platform = runtime::device().target().platform;
    TORCH_CHECK_WITH(OutOfMemoryError,
                     bytes < runtime::kSurelyFits || bytes <= platform.most_bytes(),
                     runtime::OutOfMemory(c10::str("a tensor needs ", bytes,
                                                   " bytes, and this process can have ",
                                                   platform.most_bytes(), "."))
                         .what());
    return make_data_ptr(std::allocate_shared<Storage>(graph::Recycler<Storage>(), bytes), bytes,
                         current_device());
  }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "xla storage cannot be copied by address; use clone()");
  }
};

Allocator allocator;

const SharedStorage& unwrap(const c10::Storage& storage) {
  const auto* shared = storage.data_ptr().cast_context<SharedStorage>(&delete_storage);
  TORCH_CHECK(shared != nullptr,
              "expected a tensor with storage on the xla device, but its storage is on ",
              storage.device());
  return *shared;
}

// Returns the device's index.
int check_options(optional<at::Layout> layout, optional<at::Device> device, optional<bool> pinned) {
  TORCH_CHECK_NOT_IMPLEMENTED(layout.value_or(at::kStrided) == at::kStrided,
                              "xla tensors are strided, but the layout asked for is ", *layout);
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return checked_index(device ? device->index() : c10::DeviceIndex{-1});
}

Tensor empty(at::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout> layout,
             optional<at::Device> device, optional<bool> pinned,
             optional<at::MemoryFormat> format) {
  const runtime::DeviceScope scope(check_options(layout, device, pinned));
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout> layout, optional<at::Device> device,
                     optional<bool> pinned) {
  const runtime::DeviceScope scope(check_options(layout, device, pinned));
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys,
                                           c10::dtype_or_default(dtype));
}

// Core assumes that XLA has no strides, and would make this contiguous.
Tensor empty_like(const Tensor& self, optional<at::ScalarType> dtype, optional<at::Layout> layout,
                  optional<at::Device> device, optional<bool> pinned,
                  optional<at::MemoryFormat> format) {
  const bool preserves = format.value_or(at::MemoryFormat::Preserve) == at::MemoryFormat::Preserve;
  if (!preserves || self.layout() != at::kStrided || self.is_non_overlapping_and_dense()) {
    return at::native::empty_like(self, dtype, layout, device, pinned, format);
  }
  return at::empty_strided(self.sizes(), strides_like(self, at::MemoryFormat::Preserve),
                           dtype.value_or(self.scalar_type()), layout,
                           device.value_or(self.device()), pinned);
}

void make_room(const Tensor& self) {
  if (self.numel() == 0) return;
  const size_t needed = at::detail::computeStorageNbytes(self.sizes(), self.strides(),
                                                         self.itemsize(), self.storage_offset());
  if (needed > self.storage().nbytes())
    resize_storage(self.storage(), static_cast<int64_t>(needed));
}

const Tensor& resize(const Tensor& self, at::IntArrayRef sizes, optional<at::MemoryFormat> format) {
  at::detail::check_size_nonnegative(sizes);
  TORCH_CHECK(format != at::MemoryFormat::Preserve, "resize_: unsupported memory format ", *format);
  if (self.sizes() != sizes) self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  make_room(self);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the signature is ATen's.
}

Tensor& set_storage(Tensor& self, at::Storage storage, int64_t offset, at::IntArrayRef sizes,
                    at::IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides,
                              /*check_offset_in_bounds=*/false);
  c10::TensorImpl& impl = *self.unsafeGetTensorImpl();
  impl.set_storage_offset(offset);
  if (strides.empty()) {
    impl.set_sizes_contiguous(sizes);
  } else {
    impl.set_sizes_and_strides(sizes, strides);
  }
  make_room(self);
  return self;
}

Tensor& set_empty(Tensor& self) {
  return set_storage(self, at::empty({0}, self.options()).storage(), 0, {0}, {});
}

// `Module.to` assigns to `param.data` only if this holds. Otherwise it makes new parameters, which
// unties tied weights and leaves earlier optimizers updating nothing.
bool has_compatible_shallow_copy_type(const Tensor& self, const Tensor& from) {
  const auto is_plain = [](const Tensor& tensor) {
    return tensor.key_set().has(c10::DispatchKey::Dense) && !tensor.is_nested() &&
           !tensor.key_set().has(c10::DispatchKey::Python) && (tensor.is_cpu() || tensor.is_xla());
  };
  return (is_plain(self) && is_plain(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

const SharedStorage& storage_of(const Tensor& tensor) {
  const SharedStorage& storage = unwrap(tensor.storage());
  TORCH_CHECK(
      tensor.numel() == 0 || std::cmp_less_equal(view_of(tensor).end(), tensor.storage().nbytes()),
      "the tensor ", describe(tensor), " reaches past the end of its storage, which has ",
      tensor.storage().nbytes(), " bytes");
  return storage;
}

runtime::Device& owner_of(const Tensor& tensor) { return runtime::device(tensor.device().index()); }

View view_of(const Tensor& tensor) {
  return {dtype_of(tensor), tensor.sizes(), tensor.strides(), tensor.storage_offset()};
}

Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType type) {
  if (strides.empty())
    return at::detail::empty_generic(sizes, &allocator, kKeys, type, std::nullopt);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, type);
}

graph::Ints strides_like(const Tensor& tensor, at::MemoryFormat format) {
  if (format != at::MemoryFormat::Preserve) {
    return at::detail::empty_meta(tensor.sizes(), at::kByte, format).strides().vec();
  }
  if (tensor.is_non_overlapping_and_dense()) return tensor.strides().vec();
  return at::infer_dense_strides(tensor.sizes(), tensor.strides());
}

void resize_storage(const c10::Storage& storage, int64_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  TORCH_CHECK(bytes >= 0, "resize_: a storage cannot have ", bytes, " bytes");
  const SharedStorage contents = unwrap(storage);
  runtime::device(storage.device().index()).inspect([&] { contents->resize(bytes); });
  storage.set_data_ptr_noswap(make_data_ptr(contents, bytes, storage.device()));
  storage.set_nbytes(static_cast<size_t>(bytes));
}

c10::DeviceIndex checked_index(c10::DeviceIndex index) {
  if (index < 0) return current_device().index();
  TORCH_CHECK_INDEX(index == 0 || index < runtime::device_count(),
                    "there is no device xla:", static_cast<int>(index), ": this process has ",
                    runtime::device_count(), ". A rank's own is what torch_xla.device() returns.");
  return index;
}

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  c10::SetAllocator(c10::DeviceType::XLA, &allocator);
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("empty_like", TORCH_FN(empty_like));
  library.impl("resize_", TORCH_FN(resize));
  library.impl("set_", TORCH_FN(set_empty));
  library.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  library.impl("set_.source_Storage",
               static_cast<Tensor& (*)(Tensor&, at::Storage)>(&at::native::set_));
  library.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  library.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  library.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) {
  library.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

}  // namespace lockstep::tensor
