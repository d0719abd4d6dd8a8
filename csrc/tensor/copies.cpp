#include "tensor/copies.h"

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

#include "graph/arithmetic.h"
#include "tensor/allocation.h"
#include "tensor/tiles.h"
#include "tensor/values.h"

namespace lockstep::tensor {
namespace {

using at::Tensor;
using graph::Value;
using std::optional;

// A value to fetch, and where a tensor's elements lie in it.
struct Source {
  Value value;
  graph::Ints strides;
  int64_t offset;
};

Source locate(runtime::Device& device, const Tensor& tensor) {
  Storage& storage = *storage_of(tensor);
  const View view = view_of(tensor);
  return device.inspect([&]() -> Source {
    // Taking the view on the host needs no program, but may move more bytes over a bus.
    const optional<runtime::Segment> segment = storage.segment_holding(view);
    if (segment && (device.target().platform.reads_in_place() ||
                    segment->value.size() <= 2 * tensor.numel())) {
      return {segment->value, tensor.strides().vec(), view.relative_to(segment->begin).offset};
    }
    return {storage.read(view), graph::row_major_strides(view.sizes), 0};
  });
}

// Other processes' tiles must be gathered first, so all processes must read the value.
Value readable(runtime::Device& device, Value value) {
  const runtime::Target& target = device.target();
  if (target.members.empty() || std::ssize(target.members) == target.platform.partition_count())
    return value;
  return device.inspect([&] {
    return value.is_pending() || !is_whole(tiling_of(value)) ? tile(value, nullptr) : value;
  });
}

// Calls `use` with each tensor's index and a CPU view of its contents, which is valid only then.
// The tensors are on one device.
void visit_on_host(at::TensorList tensors, const std::function<void(size_t, const Tensor&)>& use) {
  if (tensors.empty()) return;
  runtime::Device& device = owner_of(tensors.front());
  std::vector<Source> sources;
  graph::Values values;
  for (const Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    values.push_back(
        readable(device, std::move(sources.emplace_back(locate(device, tensor)).value)));
  }
  std::vector<runtime::HostContents> contents;
  try {
    contents = device.read(values);
  } catch (const std::out_of_range& bad_index) {
    TORCH_CHECK_INDEX(false, bad_index.what());
  } catch (const runtime::OutOfMemory& error) {
    TORCH_CHECK_WITH(OutOfMemoryError, false, error.what());
  }
  size_t next = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = tensors[i];
    if (tensor.numel() == 0) continue;
    const std::byte* first = contents[next].data() + (sources[next].offset * tensor.element_size());
    const Tensor view = at::from_blob(const_cast<std::byte*>(first), tensor.sizes(),
                                      sources[next].strides, tensor.scalar_type());
    view._set_conj(tensor.is_conj());
    view._set_neg(tensor.is_neg());
    use(i, view);
    ++next;
  }
}

void upload(const Tensor& self, const Tensor& source) {
  // Arranging the elements on the host makes the upload the storage's segment as it is.
  const bool arrange = self.sizes() == source.sizes() && !self.is_contiguous();
  const graph::Ints order = view_of(self).memory_order();
  const Tensor target = arrange ? self.permute(order) : self;
  const Tensor host = (arrange ? source.permute(order) : source)
                          .to(at::kCPU, self.scalar_type())
                          .resolve_conj()
                          .resolve_neg()
                          .contiguous();
  const graph::Tiling* tiling = host.sizes() == target.sizes() ? tiling_of(target) : nullptr;
  write(target, broadcast(owner_of(self).upload(shape_of(host), host.const_data_ptr(), tiling),
                          target.sizes()));
}

void copy_on_devices(const Tensor& self, const Tensor& source) {
  at::assert_no_partial_overlap(self, source);
  if (self.dtype() != source.dtype() &&
      !(find_dtype(self.scalar_type()) && find_dtype(source.scalar_type()))) {
    upload(self, to_cpu(source).front());
    return;
  }
  if (source.is_complex() && !self.is_complex() && self.scalar_type() != at::kBool) {
    TORCH_WARN_ONCE("Casting complex values to real discards the imaginary part");
  }
  Value value = read(source);
  if (source.device() != self.device()) value = owner_of(self).copy_from(owner_of(source), value);
  write(self, broadcast(convert(value, dtype_of(self)), self.sizes()));
}

Tensor& copy(Tensor& self, const Tensor& source, bool /*non_blocking*/) {
  if (self.is_same(source)) return self;
  TORCH_CHECK(at::is_expandable_to(source.sizes(), self.sizes()), "copy_: the size of ",
              describe(source), " must match or broadcast to that of ", describe(self));
  TORCH_CHECK(!self._is_zerotensor(), "copy_: a ZeroTensor is immutable; clone it first");
  at::assert_no_internal_overlap(self);
  if (self.numel() == 0) return self;
  if (source._is_zerotensor()) return self.zero_();
  if (!self.is_xla()) {
    visit_on_host(source, [&](size_t /*index*/, const Tensor& view) { self.copy_(view); });
  } else if (source.is_xla()) {
    copy_on_devices(self, source);
  } else {
    upload(self, source);
  }
  return self;
}

// Core's version drops permuted strides whenever XLA is involved.
Tensor to_copy(const Tensor& self, optional<at::ScalarType> dtype, optional<at::Layout> layout,
               optional<at::Device> device, optional<bool> pinned, bool /*non_blocking*/,
               optional<at::MemoryFormat> format) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      self.layout() == at::kStrided && layout.value_or(at::kStrided) == at::kStrided,
      "to: xla tensors are strided, but this copies from layout ", self.layout(), " to ",
      layout.value_or(self.layout()));
  Tensor result = at::empty_strided(
      self.sizes(), strides_like(self, format.value_or(at::MemoryFormat::Preserve)),
      dtype.value_or(self.scalar_type()), at::kStrided, device.value_or(self.device()), pinned);
  return result.copy_(self);
}

at::Scalar local_scalar(const Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "item: ", describe(self), " has no element to return");
  at::Scalar number;
  visit_on_host(
      self, [&](size_t /*index*/, const Tensor& view) { number = view.as_strided({}, {}).item(); });
  return number;
}

}  // namespace

std::vector<Tensor> to_cpu(at::TensorList tensors) {
  std::vector<Tensor> copies;
  for (const Tensor& tensor : tensors) {
    copies.push_back(at::empty_strided(
        tensor.sizes(), strides_like(tensor, at::MemoryFormat::Preserve), tensor.scalar_type()));
  }
  visit_on_host(tensors, [&](size_t index, const Tensor& view) { copies[index].copy_(view); });
  return copies;
}

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  library.impl("copy_", TORCH_FN(copy));
  library.impl("_to_copy", TORCH_FN(to_copy));
  library.impl("_local_scalar_dense", TORCH_FN(local_scalar));
}

}  // namespace lockstep::tensor
