// An xla tensor is a plain strided TensorImpl whose DataPtr carries a Storage.
#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/storage.h"

namespace lockstep::tensor {

using graph::View;
using runtime::Storage;

// Raises unless `tensor` is on the device and within its storage.
const std::shared_ptr<Storage>& storage_of(const at::Tensor& tensor);

runtime::Device& owner_of(const at::Tensor& tensor);

// The result borrows the tensor's sizes and strides.
View view_of(const at::Tensor& tensor);

// Contiguous if `strides` is empty. The contents are undefined, and nothing is recorded.
at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType type);

// The strides that eager gives to a copy of `tensor` in `format`.
graph::Ints strides_like(const at::Tensor& tensor, at::MemoryFormat format);

void resize_storage(const c10::Storage& storage, int64_t bytes);

// Returns `index`, or the current device's if it is negative.
c10::DeviceIndex checked_index(c10::DeviceIndex index);

}  // namespace lockstep::tensor
